"""Runs the kernels on a tensor subclass that only carries more information, and gives back that subclass."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fusednorm import compat

# Their subclasses pass each call on to torch unchanged. Any other may have a norm of its own.
_TRANSPARENT = ("monai.data.meta_tensor", "torchvision.tv_tensors", "fastai.")


@cache
def _is_plain(kind: type) -> bool:
    if not issubclass(kind, Tensor) or kind in compat.PLAIN_TENSORS or compat.has_own_dispatch(kind):
        return False
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    if owner in compat.PLAIN_TENSORS or owner.__module__.startswith(_TRANSPARENT):
        return True
    if "Uninitialized" in owner.__name__:  # torch's own error says what to do
        return False
    message = f"fusednorm leaves a {kind.__name__} to torch's operators, since its __torch_function__ may change a norm"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False


def are_among(operands: Any) -> bool:
    return any(map(_is_plain, map(type, operands)))


def on_plain_tensors(function: Callable[..., Any], *operands: Any) -> Any:
    def fusednorm_norm(*values: Any) -> Any:
        return function(*[value.as_subclass(Tensor) if _is_plain(value.__class__) else value for value in values])

    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if has_torch_function(tensors):
        return handle_torch_function(fusednorm_norm, tensors, *operands)
    return fusednorm_norm(*operands)

"""What every pass does around its launch, and every autograd Function around its saved tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.kernels.layout import Strides, has_strides


class _OnDevice:
    def __init__(self, label: str, index: int) -> None:
        self.range, self.device = compat.profiler_range(label), torch.cuda.device(index)

    def __enter__(self) -> None:
        self.device.__enter__()
        self.range.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.range.__exit__(*error)
        self.device.__exit__(*error)


def launch_scope(name: str, device: torch.device) -> Callable[[], Any]:
    """Returns what makes a context that names the pass in the profiler, and makes its GPU the current one."""
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        return partial(_OnDevice, f"fusednorm::{name}", device.index)
    return partial(compat.profiler_range, f"fusednorm::{name}")


def examples_of(x: Tensor, dtypes: Iterable[torch.dtype | None]) -> list[Any]:
    """Returns an empty tensor on x's device for each dtype that is not None."""
    return [None if dtype is None else x.new_empty(0, dtype=dtype) for dtype in dtypes]


def refuse(check: Callable[..., object], operands: Any, spec: Any) -> NoReturn:
    """A pass compares only sizes. The full check then names the operand that is at fault."""
    check(operands, spec)
    raise RuntimeError(f"{spec.op}: the operands' sizes do not suit each other")


def laid_out(tensor: Tensor, strides: Strides) -> Tensor:
    """Returns the tensor, or a copy of it with these strides."""
    if tensor.stride() == strides or has_strides(tensor, strides):
        return tensor
    return compat.empty_strided(tensor.device)(tuple(tensor.shape), strides, tensor.dtype).copy_(tensor)


def are_contiguous(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def gradient_dtypes(*operands: Tensor | None) -> list[torch.dtype | None]:
    """Returns the dtype of each operand's gradient, or None where none is wanted."""
    return [operand.dtype if operand is not None and operand.requires_grad else None for operand in operands]


def only_wanted(dtypes: Sequence[torch.dtype | None], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if dtype is None else gradient for dtype, gradient in zip(dtypes, gradients, strict=True)]


def saved_tensors(ctx: Any, op: str) -> Sequence[Any]:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(
            f"fusednorm's {op} reads its operands in backward, where a norm written by hand may keep a copy. "
            f"Change them out of place, or leave this norm to torch with convert(model, exclude=...): {error}"
        ) from None

"""What lies behind a tensor, and the quickest ways to compare and to allocate one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusednorm.compat.modes import dispatch_modes, is_jit_tracing, transforms_active
from fusednorm.compat.names import essential, find, private

PLAIN_TENSORS = (Tensor, nn.Parameter)
TRACED_TENSORS = (
    find("torch._subclasses.fake_tensor.FakeTensor"),
    find("torch._subclasses.functional_tensor.FunctionalTensor"),
)

has_storage = essential("torch._C._has_storage", True)
leaves, map_leaves = private("torch.utils._pytree.tree_leaves"), private("torch.utils._pytree.tree_map")
fake_tensors = private("torch._subclasses.fake_tensor.FakeTensorMode")
_is_zero = essential("torch.Tensor._is_zerotensor", False)
_is_wrapped = essential("torch._C._functorch.is_functorch_wrapped_tensor", False)
_unwrapped = essential("torch._C._functorch.get_unwrapped", None)
_has_kernel = find("torch._C._dispatch_has_kernel_for_dispatch_key")
CUDA_AUTOCASTS_RMS_NORM = bool(_has_kernel and _has_kernel("aten::rms_norm", "AutocastCUDA"))
_batch_norm_backend = private("torch._C._select_batch_norm_backend", lambda *_: "Cudnn")
_EMPTY_STRIDED = {kind: find(f"torch._C._dynamo.guards._empty_strided_{kind}") for kind in ("cpu", "cuda")}


def is_lazy(tensor: Tensor) -> bool:
    """Whether the tensor's values are not simply what lies at its address."""
    return tensor.is_neg() or _is_zero(tensor)


def with_memory(tensor: Tensor) -> Tensor | None:
    """The tensor whose memory holds this one's values, under any wrappers of torch.func; None if there is none."""
    while tensor is not None and _is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    is_ordinary = type(tensor) in PLAIN_TENSORS and has_storage(tensor) and not tensor.is_nested
    return tensor if is_ordinary and not _is_zero(tensor) else None


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def memory_of(tensor: Tensor) -> int:
    """Returns a number that a tensor shares with its views, also if they are fake."""
    return tensor.untyped_storage()._cdata


class _PublicGuards:
    def __init__(self, *tensors: Tensor, dynamic_dims_sizes: Any, dynamic_dims_strides: Any) -> None:
        self.sized = [None in sizes for sizes in dynamic_dims_sizes or [()] * len(tensors)]
        self.kind = self._kind(tensors)

    def _kind(self, tensors: Sequence[Tensor]) -> list[object]:
        kinds: list[object] = [
            torch.is_autocast_enabled("cuda"),
            dispatch_modes(),
            transforms_active(),
            is_jit_tracing(),
        ]
        for t, is_sized in zip(tensors, self.sized, strict=True):
            layout = with_memory(t) is t and (t.dim() if is_sized else (t.shape, t.stride()))
            kinds.append((layout, t.dtype, t.device, t.requires_grad, t.is_neg()))
        return kinds

    def check(self, *tensors: Tensor) -> bool:
        return self._kind(tensors) == self.kind


_guards = private("torch._C._dynamo.guards.TensorGuards", _PublicGuards)


def guard_for(tensors: Sequence[Tensor], any_size: Sequence[bool] = ()) -> Callable[..., bool]:
    """A native test that other tensors are of the same kind as these, and are dispatched the same way.

    It covers type, dtype, device, `requires_grad` and dispatch keys; and the shape and strides of each tensor that may
    not have `any_size`. The keys show lazy negation, autocast, inference mode, tracing, torch.func and dispatch modes.
    """
    sizes = strides = None
    if any_size:
        pairs = list(zip(tensors, any_size, strict=True))
        sizes = [[None] * t.dim() if is_free else list(t.shape) for t, is_free in pairs]
        strides = [[None] * t.dim() if is_free else list(t.stride()) for t, is_free in pairs]
    return _guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def empty_strided(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Returns an allocator that skips the dispatcher, as Inductor's code does. A GPU must be the current one."""
    # In deterministic mode, the dispatcher fills new memory.
    if torch.are_deterministic_algorithms_enabled() or (direct := _EMPTY_STRIDED.get(device.type)) is None:
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return direct


def uses_cudnn(x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, eps: float) -> bool:
    """Whether torch's BatchNorm would. Of the running statistics it asks only that they exist."""
    if weight is None or bias is None:
        return False
    return "Native" not in str(_batch_norm_backend(x, weight, bias, weight, bias, training, eps))


def tensors_in(structure: Any) -> list[Tensor]:
    """The tensors in its tuples, lists, dicts and dataclasses."""
    found = list[Tensor]()
    for leaf in leaves(structure):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, dict):
            found += tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def intercept_calls(op: Any, shortcut: Callable[..., Any]) -> Callable[..., Any]:
    """Calls of an op of ours from Python go to `shortcut` first. Returns the way on, through the dispatcher.

    A torch that no longer reads this attribute dispatches every call.
    """
    dispatched, op._op = getattr(op, "_op", op), shortcut
    return dispatched

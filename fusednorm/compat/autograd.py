"""Autograd's nodes, and the tensors that they save."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from fusednorm.compat.modes import transforms_active
from fusednorm.compat.modules import T
from fusednorm.compat.names import private
from fusednorm.compat.tensors import is_lazy, memory_of, with_memory

# The hooks of `recompute_norms`.
transparent_hooks: set[Callable[..., Any]] = set()
assert_on_the_device = private("torch._assert_async", lambda *_: None)
_use_count = private("torch._C._storage_Use_Count", lambda _: 2)
saved_tensors_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks", lambda _: None)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble for torch.func, which a plan has already ruled out."""
    cast(Any, function)._backward_cls.apply = function.backward  # spares the search for it on every call
    return cast(Any, super(torch.autograd.Function, function)).apply


def can_hook_saved_tensors() -> bool:
    """Without displacing another hook, which only runs while it is innermost."""
    is_free = saved_tensors_hooks(True) is None and cast(Any, torch._C._autograd)._saved_tensors_hooks_is_enabled()
    return is_free and not transforms_active()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_plain_view(tensor: Tensor, base: Tensor) -> bool:
    return with_memory(tensor) is tensor and not is_lazy(tensor) and memory_of(tensor) == memory_of(base)


def witness_of(tensor: Tensor) -> Tensor:
    """It goes on sharing the tensor's count of changes, but not its memory."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness


def is_sole_owner(storage: Any) -> bool:
    """Whether no tensor uses this memory any more."""
    return _use_count(storage._cdata) == 1


def after_backward(callback: Callable[[], None]) -> bool:
    """False if no backward is running."""
    try:
        cast(Any, torch.autograd.Variable)._execution_engine.queue_callback(callback)
    except (AttributeError, RuntimeError):
        return False
    return True


def age_of(node: Any) -> int:
    return node._sequence_nr()


def result_of(node: Any, place: int = 0) -> Any:
    """It has the shape, dtype and device of what the node's operator gave."""
    metadata = node._input_metadata[place]
    return SimpleNamespace(shape=metadata.shape, dtype=metadata.dtype, device=getattr(metadata, "device", None))


def saved_by(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """None if it was not saved, was changed or freed, or is behind a hook that reading it would set off."""
    try:
        hook = getattr(node, f"_raw_saved_{name}").unpack_hook
        is_readable = hook is None or (
            hook in transparent_hooks and hasattr(getattr(node, f"_raw_saved_{name}").data, "tensor")
        )
        return saved_by(node, name) if is_readable else None
    except (AttributeError, RuntimeError):
        return None


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")]


def unhooked_slots(node: Any) -> Iterator[tuple[Any, Tensor]]:
    """Each of the node's saved tensors that has no hook yet, with the slot that holds it."""
    for name in _slot_names(node.__class__):
        with suppress(AttributeError, RuntimeError):  # it was changed, or freed
            found = getattr(node, f"_raw_saved_{name}")
            slots = found if isinstance(found, tuple) else (found,)
            if all(slot is None or slot.unpack_hook is None for slot in slots):
                tensors = (
                    node.saved_tensors if name == "tensors" and hasattr(node, "saved_tensors") else saved_by(node, name)
                )
                pairs = zip(slots, tensors if isinstance(found, tuple) else (tensors,), strict=True)
                yield from ((slot, tensor) for slot, tensor in pairs if tensor is not None)


def is_copy(node: Any) -> bool:
    return node.name() in ("ToCopyBackward0", "CloneBackward0")


def rearrangement(node: Any) -> Callable[[Tensor], Tensor] | None:
    """What the operator behind an autograd node did, if it only moved elements."""
    name = node.name()
    if name in ("AliasBackward0", "ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"):
        return operator.methodcaller("reshape", node._input_metadata[0].shape)
    if name not in ("TransposeBackward0", "PermuteBackward0"):
        return None
    saved = (node._saved_dim0, node._saved_dim1) if name == "TransposeBackward0" else node._saved_dims
    dims = [dim - 2**64 * (dim >= 2**63) for dim in saved]  # torch reads them back unsigned
    return operator.methodcaller("transpose" if name == "TransposeBackward0" else "permute", *dims)


def _checkpoint_of(pack: Any) -> tuple[Any, bool]:
    """torch's record of the checkpoint that this hook serves, if it serves one, and whether that is recomputing."""
    pack = inspect.unwrap(pack)
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or not inspect.isfunction(pack):
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def as_in_forward(question: str, answer: T) -> T:
    """`answer`; but while a checkpoint recomputes, the one that its forward had, since other paths save other tensors.

    If that had several, the checkpointed function itself decides, and will do so again.
    """
    if torch.compiler.is_dynamo_compiling() or (hooks := saved_tensors_hooks(False)) is None:
        return answer
    checkpoint, is_recomputing = _checkpoint_of(hooks[0])
    if checkpoint is None:
        return answer
    answers = vars(checkpoint).setdefault(f"fusednorm's {question}", set())
    if not is_recomputing:
        answers.add(answer)
    return next(iter(answers)) if len(answers) == 1 else answer

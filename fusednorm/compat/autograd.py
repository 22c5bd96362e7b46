"""Autograd's nodes, and the tensors that they save."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, cast

import torch
from torch import Tensor

from fusednorm.compat.modules import T
from fusednorm.compat.names import Feature, find, private
from fusednorm.compat.tensors import is_lazy

RECOMPUTING = Feature(
    "fusednorm recomputes nothing",
    "torch._assert_async",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch._C._current_graph_task_id",
    "torch._C._storage_Use_Count",
    "torch._C._FunctionBase._raw_saved_tensors",
    "torch.autograd.Variable._execution_engine.queue_callback",
    *(f"torch._C._autograd.SavedTensor.{name}" for name in ("data", "unpack_hook", "register_hooks")),
    *(
        f"torch._C:_functions.ReluBackward0.{name}"
        for name in ("_raw_saved_result", "_saved_result", "_input_metadata", "_sequence_nr")
    ),
)

assert_on_the_device = private("torch._assert_async")
saved_tensors_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks", lambda _: None)
# Whether the backward that is running retains its graph. It is true outside backward.
keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph")
current_stream = private("torch._C._accelerator_getStream", torch.accelerator.current_stream)  # which is slower
storage_use_count = private("torch._C._storage_Use_Count")
_graph_task_id = private("torch._C._current_graph_task_id")
address_of, version_of = attrgetter("_cdata"), attrgetter("_version")
age_of = methodcaller("_sequence_nr")


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble for torch.func, which a plan has already ruled out."""
    cast(Any, function)._backward_cls.apply = function.backward  # spares the search for it on every call
    return cast(Any, super(torch.autograd.Function, function)).apply


def node_class_of(function: Any) -> type:
    return function._backward_cls


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a plain dense tensor, whose values are simply what lies at its address."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_conj() or is_lazy(tensor) or tensor.is_quantized)


def is_plain_view(tensor: Tensor, base: Tensor) -> bool:
    return is_ordinary(base) and tensor.dtype == base.dtype and tensor.untyped_storage() is base.untyped_storage()


@cache
def _nothing(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")


def version_witness(tensor: Tensor) -> Tensor:
    """Returns a tensor that goes on sharing this one's count of changes, but not its memory."""
    witness = tensor.detach()
    witness.data = _nothing(tensor.dtype)
    return witness


def running_backward() -> int | None:
    """Returns the number of the innermost backward that this thread is working for."""
    number = _graph_task_id()
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    cast(Any, torch.autograd.Variable)._execution_engine.queue_callback(callback)


def node_class(operator: str, overload: int = 0) -> type:
    """The class of the autograd node for one of torch's operators. If it is gone, a class that no node has."""
    return find(f"torch._C:_functions.{operator}Backward{overload}") or type(operator, (), {})


def result_of(node: Any, place: int = 0) -> Any:
    """Returns an object with the shape, dtype and device of what the node's operator gave."""
    return node._input_metadata[place]


def saved_option(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def signed(dim: int) -> int:
    """torch reads a saved dimension back as an unsigned number."""
    return dim - 2**64 if dim >= 2**63 else dim


def has_slot(kind: type, name: str) -> bool:
    return hasattr(kind, f"_raw_saved_{name}")


def slot_of(node: Any, name: str) -> Any:
    """Returns the slot that holds a saved tensor. Its `data` is that tensor, or what a hook has put in its place."""
    return getattr(node, f"_raw_saved_{name}")


def slots_of(node: Any) -> list[Any]:
    """All the slots of any node, for reading only."""
    found = [getattr(node, name) for name in dir(type(node)) if name.startswith("_raw_saved_")]
    return [slot for entry in found for slot in (entry if isinstance(entry, tuple) else [entry]) if slot is not None]


def is_checkpoints_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """None if it was not saved, was changed or freed, or is behind a hook that reading it would set off."""
    try:
        return getattr(node, f"_saved_{name}") if getattr(node, f"_raw_saved_{name}").unpack_hook is None else None
    except RuntimeError:
        return None


def _users_of(node: Any, name: str) -> tuple[int, int] | None:
    """Returns the counts of references to a saved tensor, and to its memory."""
    if (tensor := saved_tensor(node, name)) is None or not is_ordinary(tensor):
        return None
    return sys.getrefcount(tensor), storage_use_count(address_of(tensor.untyped_storage()))


@cache
def _users_of_a_mask() -> tuple[int, int] | None:
    """These depend on the versions of Python and torch."""
    with torch.inference_mode(False), torch.enable_grad():
        product = torch.ones(1, device="cpu", requires_grad=True) * torch.ones(1, device="cpu")
    return _users_of(product.grad_fn, "other")


def is_only_saved(node: Any, name: str) -> bool:
    """Whether the program has no way to reach the tensor that the node saved. The caller must not hold it either."""
    return _users_of(node, name) == _users_of_a_mask()


def saved_tensors_with_slots(node: Any) -> list[tuple[Any, Tensor | None]]:
    """Those of an autograd Function's node. There are none if any was changed or freed, or is behind a hook."""
    try:
        slots = node._raw_saved_tensors
        if any(slot.unpack_hook is not None for slot in slots):
            return []
        return list(zip(slots, node.saved_tensors, strict=True))
    except RuntimeError:
        return []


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

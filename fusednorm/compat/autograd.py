"""Autograd's nodes, and the tensors that they save."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from fusednorm.compat.modes import transforms_active
from fusednorm.compat.modules import T
from fusednorm.compat.names import private
from fusednorm.compat.tensors import is_lazy, memory_of, with_memory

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


def is_direct(node: Any) -> bool:
    """Whether the autograd node is that of a Function given to `direct_apply`."""
    return "apply" in vars(type(node)) and isinstance(node, torch.autograd.function.BackwardCFunction)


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


def is_computed_in_the_graph(tensor: Tensor) -> bool:
    """Of a traced tensor that needs a gradient. AOTAutograd gives a graph's inputs a node that only raises."""
    return tensor.grad_fn is not None and type(tensor.grad_fn).__name__ != "Error"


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

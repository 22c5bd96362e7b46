"""Finds the saved tensors that can be rebuilt, and drops them.

A converted norm looks back through autograd's graph, so that it needs no block around the forward pass.
`recompute_norms` sees each tensor as it is saved.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fusednorm import compat
from fusednorm.ops.outputs import recording
from fusednorm.recompute.recipes import Edge, note_value, recipe_for, value_at, was_written_unseen
from fusednorm.recompute.values import Dropped, Value, check_version, release_the_unreachable


def _is_a_backup(tensor: Tensor, saver: Any) -> bool:
    """A step in place saves a copy of its input, and then writes over the original."""
    node = tensor.grad_fn
    return bool(saver and node and compat.is_copy(node)) and saver.next_functions[0] == node.next_functions[0]  # type: ignore[union-attr]


def _dropped(tensor: Tensor, saver: Any = None) -> Dropped | None:
    if type(tensor) is not Tensor or tensor.grad_fn is None:
        return None
    base = compat.base_of(tensor)
    if base.grad_fn is None or tensor.dtype != base.dtype or not compat.is_plain_view(tensor, base):
        return None
    edge: Any = (base.grad_fn, base.output_nr)
    if (value := value_at(edge)) is not None:
        is_the_same = (value.memory, [value.version]) == (compat.memory_of(base), compat.versions([base]))
        return Dropped(tensor, value) if is_the_same else None
    if not 0 < base.nbytes == base.untyped_storage().nbytes() or (recipe := recipe_for(edge)) is None:
        return None
    if was_written_unseen(recipe, base, _is_a_backup(base, saver)):
        return None
    note_value(edge, value := Value(base, recipe.make, recipe.depth))
    if compat.is_copy(base.grad_fn):
        _share_equal_copies(value, base.grad_fn.next_functions[0])
    return Dropped(tensor, value)


def _share_equal_copies(value: Value, source: Edge) -> None:
    """Autocast makes a copy of a norm's result for each layer that reads it. One rebuild serves them all."""
    copies = (source[0], (source[1], value.dtype, value.strides))
    if (first := value_at(copies)) is None:
        note_value(copies, value)
    else:
        value.make = first.get


class _Kept:
    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # A result that its own node saves would make a cycle.
        self.tensor, (self.version,) = tensor if tensor.is_leaf else tensor.detach(), compat.versions([tensor])

    def unpack(self) -> Tensor:
        if compat.versions([tensor := self.tensor]) != [self.version]:
            check_version(tensor, self.version, f"a {tensor.dtype} tensor")
        return tensor


@compat.never_compiled  # operators that run between two graphs call it while Dynamo is watching
def _pack(tensor: Tensor) -> _Kept | Dropped:
    release_the_unreachable()
    return _dropped(tensor) or _Kept(tensor)


@compat.never_compiled
def _unpack(packed: _Kept | Dropped) -> Tensor:
    return packed.unpack()


def _new_nodes(tensors: list[Tensor]) -> list[Any]:
    """Those behind the tensors that no earlier call has seen, in the order in which they were made."""
    found = []
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node.next_functions and "fusednorm" not in node.metadata:
            node.metadata["fusednorm"] = True
            found.append(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(found, key=compat.age_of)


@compat.never_compiled
def drop_behind(results: Any) -> None:
    """Drops what it can of all that was saved on the way to these results."""
    if not torch.is_grad_enabled() or compat.is_watched() or compat.saved_tensors_hooks(False) is not None:
        return
    real = [tensor for tensor in compat.tensors_in(results) if type(tensor) not in compat.TRACED_TENSORS]
    nodes = _new_nodes(real)
    for clamps in False, True:  # a clamp comes last, since it can share what its readers have dropped
        for node in nodes:
            if (node.name() == "HardtanhBackward0") == clamps:
                _drop_saved(node, value_at((node, 0)) if clamps else None)
        release_the_unreachable()


def _drop_saved(node: Any, clamped: Value | None) -> None:
    """A clamp's backward only asks which values lay between its bounds, and its result shows that as well."""
    for slot, tensor in compat.unhooked_slots(node):
        is_final = clamped is not None and clamped.storage is None and clamped.strides == tensor.stride()
        dropped = (
            Dropped(tensor, clamped) if clamped and is_final and _is_a_backup(tensor, node) else _dropped(tensor, node)
        )
        if dropped is not None:
            slot.register_hooks(_giving_once(dropped), _unpack)


def _giving_once(dropped: Dropped) -> Callable[[Tensor], Dropped]:
    """Autograd keeps a slot's hook after it has let go of what the hook gave."""
    return lambda _, once=[dropped]: once.pop()  # type: ignore[misc]


def recomputing(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function whose norms are to be recomputed."""
    was_on, recording.is_on = recording.is_on, True
    try:
        results = function(*arguments)
    finally:
        recording.is_on = was_on
    drop_behind(results)
    return results


def after_forward(model: nn.Module, arguments: Any, output: Any) -> None:
    """This hook finds what was saved after a model's last norm. Pickles refer to it by name."""
    if not torch.compiler.is_dynamo_compiling():
        drop_behind(output)


@compat.constant_under_compile
def _warn_of_compiled_code() -> bool:
    warnings.warn("recompute_norms does nothing inside compiled code; put it around the compiled call", stacklevel=2)
    return True


@contextmanager
def recompute_norms() -> Iterator[None]:
    """Within the block, all of fusednorm's norms behave as after `convert(model, recompute=True)`.

    It does nothing where another hook on saved tensors is active, as in a checkpoint, or under `torch.func`.

    Example:
        >>> model = fusednorm.convert(torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 2)))
        >>> with fusednorm.recompute_norms():
        ...     loss = model(torch.randn(4, 8)).sum()
        >>> loss.backward()
    """
    if torch.compiler.is_dynamo_compiling():
        _warn_of_compiled_code()
        yield
    elif not compat.can_hook_saved_tensors():
        yield
    else:
        was_on, recording.is_on = recording.is_on, True
        try:
            with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
                yield
        finally:
            recording.is_on = was_on
            release_the_unreachable()


compat.transparent_hooks.update([_pack, _unpack])

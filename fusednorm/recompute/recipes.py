"""Reads from autograd's graph how a tensor was made, where that was from a norm by cheap steps."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.ops.outputs import Output
from fusednorm.recompute.values import Value, check_version

# Residual blocks are rebuilt each from the last, and all are then held. So every so many, one is kept.
MOST_DEPTH = 8
MOST_STEPS = 12

Edge = tuple[Any, Any]  # an autograd node, and which of its results


class Recipe(NamedTuple):
    make: Callable[[], Tensor]
    is_fresh: bool = True  # whether a later step may write over what it makes
    has_norm: bool = True
    depth: int = 0
    is_as_it_lay: bool = True  # False after a copy into an unknown layout, in which rounding may differ
    # Where the steps that could have been in place began, and how many there were.
    origin: Output | Value | None = None
    writes: int = 0


def _in_place(function: Callable[..., Tensor], *options: str) -> Callable[[Any], Callable[[Tensor, bool], Tensor]]:
    def bound(node: Any) -> Callable[[Tensor, bool], Tensor]:
        values = [compat.saved_by(node, option) for option in options]
        return lambda z, inplace: function(z, *values, inplace=inplace)

    return bound


def _gelu(node: Any) -> Callable[[Tensor, bool], Tensor]:
    approximate = compat.saved_by(node, "approximate")
    return lambda z, inplace: F.gelu(z, approximate=approximate)


_ACTIVATIONS = {
    "ReluBackward0": _in_place(F.relu),
    "HardtanhBackward0": _in_place(F.hardtanh, "min_val", "max_val"),
    "LeakyReluBackward0": _in_place(F.leaky_relu, "negative_slope"),
    "LeakyReluBackward1": _in_place(F.leaky_relu, "negative_slope"),
    "HardswishBackward0": _in_place(F.hardswish),
    "SiluBackward0": _in_place(F.silu),
    "MishBackward0": _in_place(F.mish),
    "GeluBackward0": _gelu,
}


def value_at(edge: Edge) -> Value | None:
    return edge[0].metadata.get(("fusednorm", edge[1]), lambda: None)()


def note_value(edge: Edge, value: Value) -> None:
    edge[0].metadata["fusednorm", edge[1]] = weakref.ref(value)


def _kept(node: Any, name: str) -> Recipe | None:
    """It is a tensor that the node has saved in any case."""
    if (saved := compat.saved_tensor(node, name)) is None:
        return None
    tensor, (version,) = saved.detach(), compat.versions([saved])

    def make() -> Tensor:
        check_version(tensor, version, f"a {tensor.dtype} tensor {list(tensor.shape)}")
        return tensor

    return Recipe(make, is_fresh=False, has_norm=False)


def _of_norm(node: Any, output: Output, steps: int) -> Recipe | None:
    if not output.has_residual:
        return Recipe(output.rebuild, origin=output)
    if (residual := _operand(node.next_functions[1], steps)) is None:
        return None
    return Recipe(lambda: output.rebuild(residual.make()), depth=residual.depth, origin=output)


def _joined(node: Any, first: Recipe, second: Recipe, operator: Callable[..., Tensor]) -> Recipe | None:
    if not (first.has_norm or second.has_norm):
        return None
    dtype, depth = compat.result_of(node).dtype, max(first.depth, second.depth)

    def make() -> Tensor:
        a, b = first.make(), second.make()
        is_whole = first.is_fresh and a.dtype == dtype and a.shape == torch.broadcast_shapes(a.shape, b.shape)
        return operator(a, b, out=a) if is_whole else operator(a, b).to(dtype)

    return first._replace(make=make, is_fresh=True, has_norm=True, depth=depth, writes=first.writes + 1)


def _operand(edge: Edge, steps: int) -> Recipe | None:
    if edge[0] is None:
        return None
    if (value := value_at(edge)) is not None and value.depth < MOST_DEPTH:
        return Recipe(value.get, is_fresh=False, depth=value.depth + 1, origin=value)
    # A ReLU's result that has no value by now is not going to be dropped.
    is_kept = value is None and edge[0].name() in ("ReluBackward0", "SigmoidBackward0")
    return _kept(edge[0], "result") if is_kept else None if value else recipe_for(edge, steps + 1)


def recipe_for(edge: Edge, steps: int = 0) -> Recipe | None:
    node, place = edge
    if (output := getattr(node, "output", None)) is not None and isinstance(output, Output):
        return _of_norm(node, output, steps) if place == 0 and not output.was_replaced() else None
    if steps > MOST_STEPS:
        return None
    name, edges = node.name(), node.next_functions
    if name == "MulBackward0":
        first, second = (
            _operand(e, steps) or _kept(node, own) for e, own in zip(edges, ("self", "other"), strict=True)
        )
        return first and second and _joined(node, first, second, torch.mul)
    if name == "AddBackward0" and compat.saved_by(node, "alpha") == 1:
        first = _operand(edges[0], steps)
        second = first and _operand(edges[1], steps)
        return first and second and _joined(node, first, second, torch.add)
    rearrange = compat.rearrangement(node)
    if not (rearrange or name in _ACTIVATIONS or compat.is_copy(node)):
        return None
    if (source := _operand(edges[0], steps)) is None or not source.has_norm:
        return None
    if rearrange is not None:
        return source._replace(make=lambda: rearrange(source.make()), is_fresh=False)
    if name not in _ACTIVATIONS:
        result = compat.result_of(node)
        dtype, is_on_its_device = result.dtype, result.device == compat.result_of(*edges[0]).device
        return source._replace(make=lambda: source.make().to(dtype), is_as_it_lay=False) if is_on_its_device else None
    activate, writes = _ACTIVATIONS[name](node), source.writes + 1
    recipe = source._replace(make=lambda: activate(source.make(), source.is_fresh), is_fresh=True, writes=writes)
    return recipe if source.is_as_it_lay else None


def was_written_unseen(recipe: Recipe, base: Tensor, is_a_backup: bool) -> bool:
    """Whether there were more writes than the graph has steps, as under `no_grad`. The checksum finds any others."""
    (version,), origin = compat.versions([base]), recipe.origin
    if origin is None:
        return version > recipe.writes
    at_the_origin = compat.versions([origin.witness])[0] - origin.version
    if origin.memory == compat.memory_of(base):
        return at_the_origin != recipe.writes
    return at_the_origin + version > max(0, recipe.writes - 1) + is_a_backup

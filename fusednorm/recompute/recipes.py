"""A recipe says how to make a tensor again. It is plain data, and `carry_out` follows it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from fusednorm.kernels.contracts import NO_ACTIVATION, Activation
from fusednorm.ops.rebuilding import Rebuilder


class Source(Protocol):
    """A tensor that autograd holds for backward, or has dropped."""

    def get(self) -> Tensor:
        """Returns the tensor, which the caller must not write to."""


class Step(NamedTuple):
    """One of torch's operators: `function(*operands, **options)`."""

    function: Callable[..., Tensor]
    operands: tuple["Recipe", ...]
    options: dict[str, Any]


class Norm(NamedTuple):
    """One launch: `activation(norm(x) + residual)`. Its fields are the arguments of the rebuilder's `run`."""

    rebuilder: Rebuilder
    x: Source
    other: Source | None
    weight: Tensor | None
    bias: Tensor | None
    residual: "Recipe | None" = None
    activation: Activation = NO_ACTIVATION


Recipe: TypeAlias = Source | Step | Norm


def carry_out(recipe: Recipe) -> tuple[Tensor, Tensor | None]:
    """Returns the tensor, and its checksum if the kernel that made it took one."""
    if isinstance(recipe, Step):
        operands = [carry_out(operand)[0] for operand in recipe.operands]
        return recipe.function(*operands, **recipe.options), None
    if isinstance(recipe, Norm):
        residual = None if recipe.residual is None else carry_out(recipe.residual)[0]
        other = None if recipe.other is None else recipe.other.get()
        assert recipe.rebuilder.run is not None
        return recipe.rebuilder.run(recipe.x.get(), other, recipe.weight, recipe.bias, residual, recipe.activation)
    return recipe.get(), None

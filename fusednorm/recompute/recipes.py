"""A recipe says how to make a tensor again. It is plain data, and `carry_out` follows it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from fusednorm.kernels.contracts import NO_ACTIVATION, Activation
from fusednorm.ops.rebuilding import LaterSteps, Rebuilder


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
    """One launch: `activation(norm(x) + residual).to(dtype)`."""

    rebuilder: Rebuilder
    saved: Sequence[Source | None]  # what the rebuilder reads
    weight: Tensor | None
    bias: Tensor | None
    residual: "Recipe | None" = None
    activation: Activation = NO_ACTIVATION
    dtype: torch.dtype | None = None


Recipe: TypeAlias = Source | Step | Norm
VIEW_STEPS = (torch.permute, torch.transpose, torch.reshape)


def carry_out(recipe: Recipe) -> Sequence[Any]:
    """Returns the tensor, and its checksum if the kernel that made it took one."""
    if isinstance(recipe, Step) and recipe.function in VIEW_STEPS:
        operand, checksum = carry_out(recipe.operands[0])
        result = recipe.function(operand, **recipe.options)
        return result, checksum if result.data_ptr() == operand.data_ptr() else None  # a reshape may copy
    if isinstance(recipe, Step):
        operands = [carry_out(operand)[0] for operand in recipe.operands]
        return recipe.function(*operands, **recipe.options), None
    if isinstance(recipe, Norm):
        residual = None if recipe.residual is None else carry_out(recipe.residual)[0]
        saved = [None if source is None else source.get() for source in recipe.saved]
        assert recipe.rebuilder.run is not None
        steps = LaterSteps(residual, recipe.activation, recipe.dtype)
        return recipe.rebuilder.run(saved, recipe.weight, recipe.bias, steps)
    return recipe.get(), None

"""A backward that is itself differentiated, as in a gradient penalty, holds no more than torch's does.

The kernels compute the gradients. The plain-torch maths runs only for their derivatives, piece by piece.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusednorm.ops.plans import Plan
from fusednorm.ops.saving import Gradients

# The maths takes about a dozen float32 tensors of a piece's size.
PIECES, FEWEST_ELEMENTS = 8, 2**13


@dataclass
class Backward(Plan):
    """Both functions take the record of backward's operands, and return the same gradients."""

    on_kernels: Callable[[Any], Gradients]
    differentiably: Callable[[Any], Gradients]
    record: Any
    # For each operand and then each gradient, a dimension along which the norm treats pieces apart, if it has one.
    operand_dims: tuple[int | None, ...]
    gradient_dims: tuple[int | None, ...]

    def __call__(self, operands: Any) -> Gradients:
        return NormBackwardFunction.apply(self, *operands)


def _piece(tensor: Tensor | None, dim: int | None, index: int, count: int) -> Tensor | None:
    return tensor if tensor is None or dim is None or count == 1 else tensor.tensor_split(count, dim)[index]


def _derivatives(
    backward: Backward, operands: Gradients, is_wanted: Sequence[bool], cotangents: Gradients
) -> Gradients:
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias is where the search stops, so that dy's own history does not count as x's.
        aliases = [
            t.view_as(t) if t is not None and wanted else t for t, wanted in zip(operands, is_wanted, strict=True)
        ]
        gradients = backward.differentiably(backward.record(*aliases))
    pairs = [
        (gradient, cotangent.to(gradient.dtype))
        for gradient, cotangent in zip(gradients, cotangents, strict=True)
        if gradient is not None and gradient.requires_grad and cotangent is not None
    ]
    if not pairs:
        return [None] * len(operands)
    outputs, seeds = zip(*pairs, strict=True)
    inputs: Any = [alias for alias, wanted in zip(aliases, is_wanted, strict=True) if wanted]
    found = iter(torch.autograd.grad(outputs, inputs, seeds, create_graph=creates_graph, allow_unused=True))
    return [next(found) if wanted else None for wanted in is_wanted]


def _joined(parts: Sequence[Any], dim: int | None) -> Tensor | None:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return torch.stack(list(parts)).sum(0) if dim is None else torch.cat(list(parts), dim)


class NormBackwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.plan = backward
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(backward.on_kernels(backward.record(*operands)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        backward, operands, is_wanted = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[1:]
        x, dim = operands[0], backward.operand_dims[0]
        count = 1 if dim is None else max(1, min(PIECES, x.shape[dim], x.numel() // FEWEST_ELEMENTS))
        pieces = []
        for index in range(count):
            with torch.enable_grad():
                own = [_piece(t, d, index, count) for t, d in zip(operands, backward.operand_dims, strict=True)]
            seeds = [_piece(t, d, index, count) for t, d in zip(cotangents, backward.gradient_dims, strict=True)]
            pieces.append(_derivatives(backward, own, is_wanted, seeds))
        return None, *map(_joined, zip(*pieces, strict=True), backward.operand_dims)

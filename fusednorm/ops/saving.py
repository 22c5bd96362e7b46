"""What every autograd Function does around its saved tensors and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]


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

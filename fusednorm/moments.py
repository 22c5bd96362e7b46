"""var_mean, std_mean, var and std, with torch's signatures."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm import compat
from fusednorm.ops import checks
from fusednorm.ops.moment_passes import MomentOperands, Moments
from fusednorm.ops.moments import spread_and_mean
from fusednorm.ops.plans import wants_grad

Dims = int | Sequence[int] | None
NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _correction(op: str, unbiased: object, correction: object) -> float:
    if unbiased is None:
        return 1.0 if correction is None else checks.number(op, "correction", correction)
    if correction is not None:
        raise TypeError(f"{op}: give either unbiased or correction, not both")
    if not isinstance(unbiased, bool):
        raise TypeError(f"{op}: unbiased must be a bool, not {type(unbiased).__name__}; correction is keyword-only")
    return float(unbiased)


def _spread_and_mean(
    op: str, x: Tensor, dim: Any, unbiased: Any, keepdim: bool, correction: Any, aliases: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    for name in aliases:
        if name not in NUMPY_NAMES:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
    dim, keepdim = aliases.get("axis", dim), aliases.get("keepdims", keepdim)
    if isinstance(dim, bool) and unbiased is None:  # the form var(input, unbiased)
        dim, unbiased = None, dim
    if not isinstance(keepdim, bool):
        raise TypeError(f"{op}: keepdim must be a bool, not {type(keepdim).__name__}")
    if dim is None:
        dim = ()
    listed = tuple(dim) if isinstance(dim, tuple | list) else (dim,)
    for entry in listed:
        checks.is_integer(op, "each dim", entry)
    moments = Moments(op=op, dims=listed, correction=_correction(op, unbiased, correction), keepdim=keepdim)
    return spread_and_mean(moments, MomentOperands(x))


def _into(op: str, out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if wants_grad(result, out):
        raise RuntimeError(f"{op}: out= does not support automatic differentiation, but an argument requires grad")
    if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"{op}: out ({out.dtype} on {out.device}) cannot hold {result.dtype} on {result.device}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


@compat.fx_leaf
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean over `dim`, as `torch.var_mean`, in one pass.

        mean = sum(input) / n        variance = sum((input - mean)²) / (n - correction)

    `correction` is 1 unless given, and no `dim` means all. The results have the input's shape without `dim` or, with
    `keepdim`, with 1 there.

    Example:
        >>> fusednorm.var_mean(torch.tensor([[1.0, 3.0, 5.0]]), 1)
        (tensor([4.]), tensor([3.]))
    """
    return _spread_and_mean("var_mean", input, dim, unbiased, keepdim, correction, aliases)


@compat.fx_leaf
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> tuple[Tensor, Tensor]:
    """`(sqrt(variance), mean)` over `dim`, as `torch.std_mean`. The formula and shapes are those of `var_mean`.

    Example:
        >>> fusednorm.std_mean(torch.tensor([[1.0, 3.0, 5.0]]), 1)
        (tensor([2.]), tensor([3.]))
    """
    return _spread_and_mean("std_mean", input, dim, unbiased, keepdim, correction, aliases)


@compat.fx_leaf
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """`sum((input - mean)²) / (n - correction)` over `dim`, as `torch.var`. Shapes are those of `var_mean`.

    Example:
        >>> fusednorm.var(torch.tensor([[1.0, 3.0, 5.0]]), 1, keepdim=True)
        tensor([[4.]])
    """
    spread, _ = _spread_and_mean("var", input, dim, unbiased, keepdim, correction, aliases)
    return _into("var", out, spread)


@compat.fx_leaf
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """`sqrt(variance)` over `dim`, as `torch.std`. The formula and shapes are those of `var_mean`.

    Example:
        >>> fusednorm.std(torch.tensor([[1.0, 3.0, 5.0]]))
        tensor(2.)
    """
    spread, _ = _spread_and_mean("std", input, dim, unbiased, keepdim, correction, aliases)
    return _into("std", out, spread)


for _function in var_mean, std_mean, var, std:
    compat.script_as(_function, f"aten::{_function.__name__}")

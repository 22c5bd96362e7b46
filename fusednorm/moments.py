"""var_mean, std_mean, var and std, with torch's signatures."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusednorm import routing
from fusednorm.autograd.moments import moments
from fusednorm.ops import checks, reference

Dims = int | Sequence[int] | None
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _reduced_dims(op: str, dim: Any, rank: int) -> tuple[int, ...]:
    listed = () if dim is None else dim if isinstance(dim, tuple | list) else (dim,)
    dims, bound = [], max(rank, 1)
    for entry in listed:
        if not isinstance(entry, int) and not hasattr(entry, "__index__"):
            raise TypeError(f"{op}: dim must be an int or a tuple of ints, but got {dim!r}")
        index = operator.index(entry)
        if not -bound <= index < bound:
            raise IndexError(f"{op}: dim must be in the range [{-bound}, {bound - 1}], but got {index}")
        if index % bound in dims:
            raise RuntimeError(f"{op}: dim {index % bound} appears multiple times in the list of dims")
        dims.append(index % bound)
    return tuple(sorted(dims)) if dims and rank else tuple(range(rank))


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
        if name not in _NUMPY_NAMES:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
    dim, keepdim = aliases.get("axis", dim), aliases.get("keepdims", keepdim)
    if isinstance(dim, bool) and unbiased is None:  # the form var(input, unbiased)
        dim, unbiased = None, dim
    checks.is_tensor(op, "input", x)
    if not isinstance(keepdim, bool):
        raise TypeError(f"{op}: keepdim must be a bool, not {type(keepdim).__name__}")
    correction, root = _correction(op, unbiased, correction), op.startswith("std")
    backend, as_op = routing.route(x)
    if backend == "torch":
        if op.endswith("mean"):
            return getattr(torch, op)(x, dim, correction=correction, keepdim=keepdim)
        return getattr(torch, op)(x, dim, correction=correction, keepdim=keepdim), x
    dims = _reduced_dims(op, dim, x.dim())
    if x.dtype not in checks.FLOATS and not x.is_complex():
        raise RuntimeError(f"{op}: input must have a floating point or complex dtype, but got {x.dtype}")
    count = math.prod([x.shape[d] for d in dims])
    if not torch.compiler.is_compiling() and count <= correction:
        message = f"{op}(): degrees of freedom is <= 0. Correction should be less than the {count} values reduced."
        warnings.warn(message, UserWarning, stacklevel=4)
    if not dims:  # a 0-d input
        x, dims, keepdim = x.unsqueeze(0), (0,), False

    def reduce(real: Tensor, take_root: bool) -> tuple[Tensor, Tensor]:
        if backend == "reference" or not real.numel():
            return reference.moments(real, dims, correction, take_root, keepdim)
        return moments(as_op, real, dims, correction, take_root, keepdim, backend)

    if not x.is_complex():
        return reduce(x, root)
    variances, means = reduce(torch.view_as_real(x.resolve_conj()), False)
    variance = variances.sum(-1)
    return reference.safe_sqrt(variance) if root else variance, torch.complex(means[..., 0], means[..., 1])


def _into(op: str, out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if routing.wants_grad(result, out):
        raise RuntimeError(f"{op}: out= does not support automatic differentiation, but an argument requires grad")
    if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"{op}: out ({out.dtype} on {out.device}) cannot hold {result.dtype} on {result.device}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


@routing.fx_leaf
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean over `dim`, as `torch.var_mean`. `correction` is 1 unless given."""
    return _spread_and_mean("var_mean", input, dim, unbiased, keepdim, correction, aliases)


@routing.fx_leaf
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean over `dim`, as `torch.std_mean`."""
    return _spread_and_mean("std_mean", input, dim, unbiased, keepdim, correction, aliases)


@routing.fx_leaf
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
    """The variance over `dim`, as `torch.var`."""
    return _into("var", out, _spread_and_mean("var", input, dim, unbiased, keepdim, correction, aliases)[0])


@routing.fx_leaf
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
    """The standard deviation over `dim`, as `torch.std`."""
    return _into("std", out, _spread_and_mean("std", input, dim, unbiased, keepdim, correction, aliases)[0])


for _function in var_mean, std_mean, var, std:
    routing.script_as(_function, f"aten::{_function.__name__}")

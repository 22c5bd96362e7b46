"""task=accuracy: float32 error against the data's offset, for fusednorm, torch and E[x²] − E[x]²."""

from collections.abc import Callable
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

import fusednorm
from fusednorm import functional as fn
from fusednorm.tables import Page

from .settings import Settings

OFFSETS = [0.0, *(10.0**power for power in range(1, 7))]
PROMISE = 2e-6
STYLES = {"fusednorm": "#d95f02", "torch": "#1f78b4", "E[x²] − E[x]²": "#999999"}


def _naive_var(x: Tensor, dims: Any) -> Tensor:
    return x.square().mean(dims, keepdim=True) - x.mean(dims, keepdim=True).square()


def _naive_norm(x: Tensor, weight: Tensor, bias: Tensor, dims: Any) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    xhat = (x - x.mean(dims, keepdim=True)) * (_naive_var(x, dims).clamp(min=0) + 1e-5).rsqrt()
    return xhat * weight.view(shape) + bias.view(shape)


def _batch_norms(dims: Any) -> list[Callable[..., Tensor]]:
    return [
        lambda x, w, b: fn.batch_norm(x, None, None, w, b, True),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        lambda x, w, b: _naive_norm(x, w, b, dims),
    ]


CASES: dict[str, tuple[tuple[int, ...], list[Callable[..., Tensor]]]] = {
    "var": (
        (256, 4096),
        [
            lambda x, w, b: fusednorm.var(x, -1, correction=0),
            lambda x, w, b: torch.var(x, -1, correction=0),
            lambda x, w, b: _naive_var(x, -1).squeeze(-1),
        ],
    ),
    "LayerNorm": (
        (256, 4096),
        [
            lambda x, w, b: fn.layer_norm(x, w.shape, w, b),
            lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            lambda x, w, b: _naive_norm(x, w, b, -1),
        ],
    ),
    "BatchNorm, NCHW": ((32, 32, 32, 32), _batch_norms((0, 2, 3))),
    "BatchNorm, 2-D": ((16384, 64), _batch_norms(0)),
}


def _results(function: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
    y = function(*leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y.detach(), *(g for g in torch.autograd.grad(y, leaves, dy, allow_unused=True) if g is not None)]


def _errors(shape: tuple[int, ...], functions: list[Any], offset: float, device: torch.device) -> list[float]:
    torch.manual_seed(0)
    x = (torch.randn(shape, dtype=torch.float64) + offset).float()
    inputs = [tensor.to(device) for tensor in (x, torch.rand(shape[1]) + 0.5, torch.randn(shape[1]))]
    # No operation here depends on the offset, and float64 removes it exactly.
    exact = _results(functions[1], [inputs[0].double() - offset, *inputs[1:]], torch.float64)
    return [
        max(((got - want).abs().max() / want.abs().max()).item() for got, want in zip(results, exact, strict=True))
        for results in (_results(function, inputs, torch.float32) for function in functions)
    ]


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    results |= {"offsets": OFFSETS, "errors": {}}
    figure = Figure((12, 3.3), layout="constrained")
    page.table("op".ljust(15), "method".ljust(13), *(f"{offset:<6g}" for offset in OFFSETS))
    for (op, (shape, functions)), axes in zip(CASES.items(), figure.subplots(1, len(CASES), sharey=True), strict=True):
        by_offset = [_errors(shape, functions, offset, settings.torch_device()) for offset in OFFSETS]
        results["errors"][op] = dict(zip(STYLES, zip(*by_offset, strict=True), strict=True))
        for method, errors in results["errors"][op].items():
            page.row(op, method, *(f"{error:.0e}" for error in errors))
            axes.semilogy(errors, marker=".", color=STYLES[method], label=method)
        axes.axhline(PROMISE, color="black", lw=0.8, ls=":", label="the promise")
        axes.set_xticks(range(len(OFFSETS)), ["0", *(f"$10^{power}$" for power in range(1, len(OFFSETS)))])
        axes.set(title=op, xlabel="offset")
    figure.axes[0].set_ylabel("largest error / largest value")
    figure.axes[0].legend()
    figure.suptitle(f"float32 randn + offset: worst of output and gradients ({results['backend']} back end)")
    figure.savefig(page.folder / "accuracy.png", dpi=100)
    return all(error <= PROMISE for errors in results["errors"].values() for error in errors["fusednorm"])

"""Swaps a model's norms for fusednorm's and back, by changing each module's class in place."""

import re
import warnings
from typing import TypeVar

from torch import nn

from fusednorm import adapters, compat, modules
from fusednorm.fusions import AddNorm, NormActivation

Model = TypeVar("Model", bound=nn.Module)

_FUSED: dict[type[nn.Module], type[nn.Module]] = {
    getattr(nn, name): getattr(modules, name)
    for name in (
        "LayerNorm",
        "RMSNorm",
        "GroupNorm",
        "BatchNorm1d",
        "BatchNorm2d",
        "BatchNorm3d",
        "SyncBatchNorm",
        "InstanceNorm1d",
        "InstanceNorm2d",
        "InstanceNorm3d",
    )
}
_TORCH = {fused: original for original, fused in _FUSED.items()}
_NORM_NAME = re.compile(r"Norm(?![a-z])")


class _Table(str):
    """A string that a notebook or a prompt shows as a table."""

    def __repr__(self) -> str:
        return str(self)


def _named_modules(op: str, model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, not {type(model).__name__}")
    return list(model.named_modules())


def _is_fused(module: nn.Module) -> bool:
    runs_kernels = any(type(module).forward is fused.forward for fused in _TORCH)
    return (runs_kernels or isinstance(module, adapters.Adapted)) and "forward" not in vars(module)


def _fused_class(module: nn.Module) -> type[nn.Module] | None:
    if "forward" in vars(module):
        return None
    return adapters.adapted_class(type(module)) or _FUSED.get(type(module))


def convert(model: Model) -> Model:
    """Swap every norm that fusednorm knows, in place, and return the model.

    Only each module's class changes, so parameters, hooks, sharing, optimizers and wrappers are untouched.
    """
    members = [module for _, module in _named_modules("convert", model)]
    swaps = [(module, fused) for module in members if (fused := _fused_class(module))]
    for module, fused in swaps:
        module.__class__ = fused
        if isinstance(module, modules.GroupNorm):
            module._contiguous_on_cuda = True
    if not swaps:
        cause = "its norms are fused already" if any(map(_is_fused, members)) else "it has no norm that fusednorm knows"
        message = (
            f"fusednorm.convert converted nothing in {type(model).__name__}: {cause}; see fusednorm.explain(model)"
        )
        warnings.warn(message, stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert` in place, and return the model. A norm with an option that torch lacks stays, with a warning."""
    for name, module in _named_modules("revert", model):
        if type(module).__bases__[0] is adapters.Adapted:
            module.__class__ = adapters.original_class(type(module))
        elif type(module) in _TORCH:
            if options := [option for option in ("weight_offset", "out_dtype") if getattr(module, option, None)]:
                message = f"fusednorm.revert kept {name or 'the model'}: torch.nn has no {' or '.join(options)}"
                warnings.warn(message, stacklevel=2)
            else:
                module.__class__ = _TORCH[type(module)]
                vars(module).pop("_contiguous_on_cuda", None)
    return model


def _is_norm_like(module: nn.Module) -> bool:
    if isinstance(module, (*_FUSED, compat.NormBase)):
        return True
    is_container = isinstance(module, AddNorm | NormActivation | nn.Sequential)
    return not is_container and bool(_NORM_NAME.search(type(module).__name__))


def _status(module: nn.Module) -> str | None:
    if _is_fused(module):
        return "fused"
    if _fused_class(module):
        return "not converted yet: convert(model) will fuse it"
    if not _is_norm_like(module):
        return None
    if "forward" in vars(module):
        return "skipped: forward was replaced on this instance"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "skipped: lazy; run one batch, then convert"
    if base := next((base for base in _FUSED if isinstance(module, base)), None):
        kind = "a subclass of" if type(module).forward is base.forward else "has its own forward, unlike"
        return f"skipped: {kind} nn.{base.__name__}; see register_adapter"
    return "skipped: no adapter for this class; see register_adapter"


def explain(model: nn.Module) -> str:
    """A table of each norm-like module: fused, or skipped and why. The model is not changed."""
    rows = [
        (name or "(model)", type(module).__name__, status)
        for name, module in _named_modules("explain", model)
        if (status := _status(module))
    ]
    if not rows:
        return _Table(f"{type(model).__name__} has no norm-like modules.")
    summary = f"{sum(status == 'fused' for *_, status in rows)} of {len(rows)} fused"
    rows.insert(0, ("module", "class", "status"))
    names, classes = (max(len(row[column]) for row in rows) for column in (0, 1))
    return _Table("\n".join([*(f"{name:{names}}  {kind:{classes}}  {status}" for name, kind, status in rows), summary]))

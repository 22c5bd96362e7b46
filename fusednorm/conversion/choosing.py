"""Judges each module of a model: whether it is a norm, and whether it can be converted."""

from collections.abc import Iterator
from types import MethodType
from typing import NamedTuple

import torch
from torch import nn

from fusednorm import adapters, compat, liger, modules
from fusednorm.conversion.probe import NOT_A_NORM, Finding, probe
from fusednorm.conversion.screening import is_named_a_norm
from fusednorm.fusions import AddNorm, NormActivation
from fusednorm.passing import Passing

_FUSED: dict[type, type[nn.Module]] = {
    vars(kind)["_original_class"]: kind
    for kind in vars(modules).values()
    if isinstance(kind, type) and "_original_class" in vars(kind)
}
_LIGERS = "rms_norm(x) * (offset + weight), as Liger's"


class Verdict(NamedTuple):
    """What `convert` has done with a module, or would do."""

    name: str
    module: nn.Module
    finding: Finding
    is_fused: bool = False
    new_class: type[nn.Module] | None = None


def named_modules(op: str, model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, not {type(model).__name__}")
    return list(nn.Module.named_modules(model))


def held_forwards(module: nn.Module) -> list[str]:
    """Attributes that hold the class's `forward`, bound to the module. accelerate's hooks keep it so."""
    own = type(module).forward
    return [
        k for k, v in vars(module).items() if isinstance(v, MethodType) and v.__self__ is module and v.__func__ is own
    ]


def can_change_class(module: nn.Module) -> bool:
    return "forward" not in vars(module) or bool(held_forwards(module)) or liger.has_patched(module)


def _torch_formula(module: nn.Module) -> Finding:
    kind = next(kind for kind in _FUSED if isinstance(module, kind))
    return Finding(f"{modules.operator_of(kind)}(x)")


def _judge(name: str, module: nn.Module) -> Verdict:
    def skipped(reason: str) -> Verdict:
        return Verdict(name, module, Finding(None, reason))

    def found_but_left(reason: str) -> Verdict:
        return Verdict(name, module, finding._replace(formula=None, reason=reason))

    kind = type(module)
    has_lazy_parameters = any(map(nn.parameter.is_lazy, compat.parameters_of(module)))
    if has_lazy_parameters or isinstance(module, nn.modules.lazy.LazyModuleMixin):
        is_a_norm = isinstance(module, compat.TORCH_NORMS)
        return skipped("lazy; run one batch, then convert") if is_a_norm else Verdict(name, module, NOT_A_NORM)
    if isinstance(module, torch.jit.ScriptModule):
        is_a_norm = "Norm" in module.original_name
        return skipped("scripted; convert cannot change it") if is_a_norm else Verdict(name, module, NOT_A_NORM)
    if (
        liger.has_patched(module)
        and not isinstance(module, modules.Fused)
        and not compat.has_a_class_of_its_own(module)
    ):
        is_fused, finding = isinstance(module, adapters.Patchable), Finding(_LIGERS)
        patchable = None if is_fused else adapters.patchable_class(compat.original_class(kind))
        return Verdict(name, module, finding, is_fused, patchable)
    new_class = None
    runs_kernels = isinstance(module, modules.Fused) and any(kind.forward is fused.forward for fused in _FUSED.values())
    if adapters.has_adapter(kind) or (isinstance(module, adapters.Adapted) and module._has_own_formula):
        is_ligers = liger.is_its_forward(compat.original_class(kind).forward)
        finding = Finding(_LIGERS if is_ligers else "its registered adapter")
    elif runs_kernels and module._is_patched():  # type: ignore[operator]
        return skipped("its forward or its function was replaced in torch")
    elif runs_kernels or (kind in _FUSED and not isinstance(kind, Passing) and modules.is_stock(kind.forward)):
        finding, new_class = _torch_formula(module), _FUSED.get(kind)
    elif isinstance(module, AddNorm | NormActivation):
        finding = NOT_A_NORM
    else:
        finding = probe(module)
    if finding.formula is None:
        return Verdict(name, module, finding)
    if not can_change_class(module):
        return found_but_left("forward was replaced on this instance")
    if runs_kernels or isinstance(module, adapters.Adapted):
        return Verdict(name, module, finding, is_fused=True)
    if new_class is None and compat.has_a_class_of_its_own(module):
        return found_but_left("parametrised or sharded; convert before that")
    return Verdict(name, module, finding, new_class=new_class or adapters.adapted_class(kind))


def verdicts(op: str, model: nn.Module) -> Iterator[Verdict]:
    """For each module that is a norm, would be converted along with the norm that it holds, or cannot be judged."""
    for name, module in named_modules(op, model):
        try:
            verdict = _judge(name, module)
        except Exception as error:  # judging reads the user's attributes, which may do anything
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            yield Verdict(name, module, Finding(None, f"it could not be examined: {cause}", is_named_a_norm(module)))
            continue
        if verdict.finding.is_norm or verdict.finding.formula is not None:
            yield verdict

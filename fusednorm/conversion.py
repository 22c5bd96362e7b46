"""Swaps a model's norms for fusednorm's and back, by changing each module's class in place."""

import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import nn

from fusednorm import adapters, compat, modules
from fusednorm.fusions import AddNorm, NormActivation
from fusednorm.graph.nodes import is_constant
from fusednorm.graph.probe import MOST_MEMBERS, NOT_A_NORM, Finding, probe
from fusednorm.graph.standin import original_class

Model = TypeVar("Model", bound=nn.Module)
Exclusion = str | type | nn.Module

_FUSED: dict[type, type[nn.Module]] = {
    vars(kind)["_original_class"]: kind
    for kind in vars(modules).values()
    if isinstance(kind, type) and "_original_class" in vars(kind)
}
_OPERATORS = {
    "Layer": "layer_norm",
    "RMS": "rms_norm",
    "Group": "group_norm",
    "Batch": "batch_norm",
    "SyncBatch": "batch_norm",
}


class Verdict(NamedTuple):
    """What `convert` has done with a module, or would do."""

    name: str
    module: nn.Module
    finding: Finding
    is_fused: bool = False
    new_class: type[nn.Module] | None = None


def _named_modules(op: str, model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, not {type(model).__name__}")
    return list(model.named_modules())


def _held_forwards(module: nn.Module) -> list[str]:
    """Attributes that hold the class's `forward`, bound to the module. accelerate's hooks keep it so."""
    own = type(module).forward
    return [
        k for k, v in vars(module).items() if isinstance(v, MethodType) and v.__self__ is module and v.__func__ is own
    ]


def _can_change_class(module: nn.Module) -> bool:
    return "forward" not in vars(module) or bool(_held_forwards(module))


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    held = _held_forwards(module)
    module.__class__ = kind
    vars(module).update({name: MethodType(kind.forward, module) for name in held})


def _torch_formula(module: nn.Module) -> Finding:
    family = next(kind.__name__ for kind in _FUSED if isinstance(module, kind)).partition("Norm")[0]
    return Finding(f"{_OPERATORS.get(family, 'instance_norm')}(x)")


def _likeness(module: nn.Module) -> Any:
    """The same for modules that a probe would find the same."""
    parts: list[Any] = []
    for member in module.modules():
        parts += [
            type(member),
            compat.has_hooks(member),
            repr([item for item in vars(member).items() if is_constant(item)]),
        ]
        parts += [(name, tensor.shape, tensor.dtype) for name, tensor in member.named_parameters(recurse=False)]
    return tuple(parts)


def _judge(name: str, module: nn.Module, probed: dict[Any, Finding]) -> Verdict:
    def skipped(reason: str) -> Verdict:
        return Verdict(name, module, Finding(None, reason))

    kind = type(module)
    if any(map(nn.parameter.is_lazy, module.parameters())) or isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return (
            skipped("lazy; run one batch, then convert")
            if isinstance(module, compat.TORCH_NORMS)
            else Verdict(name, module, NOT_A_NORM)
        )
    new_class, runs_kernels = (
        None,
        isinstance(module, modules.Fused) and any(kind.forward is fused.forward for fused in _FUSED.values()),
    )
    if adapters.has_adapter(kind) or (isinstance(module, adapters.Adapted) and module._has_own_formula):
        finding = Finding("its registered adapter")
    elif runs_kernels and module._is_diverted(None):  # type: ignore[operator]
        return skipped("forward was replaced on torch's class")
    elif runs_kernels or (kind in _FUSED and modules.is_stock(kind.forward)):
        finding, new_class = _torch_formula(module), _FUSED.get(kind)
    elif isinstance(module, AddNorm | NormActivation) or sum(1 for _ in module.modules()) > MOST_MEMBERS:
        finding = NOT_A_NORM
    else:
        key = _likeness(module)
        finding = probed.get(key) or probed.setdefault(key, probe(module))
    if finding.formula is None:
        return Verdict(name, module, finding)
    if not _can_change_class(module):
        return Verdict(name, module, finding._replace(formula=None, reason="forward was replaced on this instance"))
    if runs_kernels or isinstance(module, adapters.Adapted):
        return Verdict(name, module, finding, is_fused=True)
    if new_class is None and compat.has_a_class_of_its_own(module):
        return Verdict(
            name, module, finding._replace(formula=None, reason="parametrised or sharded; convert before that")
        )
    return Verdict(name, module, finding, new_class=new_class or adapters.adapted_class(kind))


def verdicts(op: str, model: nn.Module) -> Iterator[Verdict]:
    """For each module that is a norm, or that would be converted along with the norm that it holds."""
    probed: dict[Any, Finding] = {}
    for name, module in _named_modules(op, model):
        verdict = _judge(name, module, probed)
        if verdict.finding.is_norm or verdict.finding.formula is not None:
            yield verdict


def excluded_by(model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> set[nn.Module]:
    """With all that they hold."""
    named = list(model.named_modules(remove_duplicate=False))
    chosen: set[nn.Module] = set()
    for entry in [exclude] if isinstance(exclude, Exclusion) else exclude:
        found: list[Any]
        if isinstance(entry, type):
            found = [module for _, module in named if isinstance(module, entry)]
        elif isinstance(entry, nn.Module):
            found = [module for _, module in named if module is entry]
        elif isinstance(entry, str):
            found = [m for name, m in named if entry in (name, type(m).__name__) or fnmatchcase(name, entry)]
        else:
            raise TypeError(f"convert: exclude takes names, classes and modules, not {type(entry).__name__}")
        if not found and not isinstance(entry, type):
            raise ValueError(f"convert: exclude names {entry!r}, which matches no module of {type(model).__name__}")
        chosen.update(member for module in found for member in module.modules())
    return chosen


def convert(model: Model, *, exclude: Exclusion | Iterable[Exclusion] = ()) -> Model:
    """Swap every norm that fusednorm recognises, in place, and return the model.

    Only each module's class changes, so parameters, hooks, sharing, optimizers and wrappers are untouched.
    `exclude` leaves modules alone, with all that they hold: by name (`*` is a wildcard), class or class name.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8))
        >>> type(fusednorm.convert(model)[0]) is fusednorm.LayerNorm
        True
    """
    found = list(verdicts("convert", model))
    excluded = excluded_by(model, exclude)
    # A module that fuses the norm inside it would bypass that norm's exclusion.
    swaps = [(v.module, v.new_class) for v in found if v.new_class and excluded.isdisjoint(v.module.modules())]
    for module, fused in swaps:
        _change_class(module, fused)
        if isinstance(module, modules.GroupNorm):
            module._contiguous_on_cuda = True
    if not swaps:
        cause = "its norms were all skipped or excluded" if found else "it has no norm that fusednorm knows"
        cause = "its norms are fused already" if any(verdict.is_fused for verdict in found) else cause
        message = (
            f"fusednorm.convert converted nothing in {type(model).__name__}: {cause}; see fusednorm.explain(model)"
        )
        warnings.warn(message, stacklevel=2)
    return model


def _obstacle_to_reverting(module: nn.Module) -> str | None:
    if original_class(type(module)) is type(module):
        return (
            "its class has since been replaced, as parametrize and fully_shard do"
            if compat.has_a_class_of_its_own(module)
            else None
        )
    if not _can_change_class(module):
        return "forward was replaced on this instance, and may call the fused one"
    if "_synchronised_over" in vars(module):
        return "its own class would not synchronise"
    options = [option for option in ("weight_offset", "out_dtype") if getattr(module, option, None)]
    return f"torch.nn has no {' or '.join(options)}" if options and isinstance(module, modules.Fused) else None


def revert(model: Model) -> Model:
    """Undo `convert` in place, and return the model. A norm that cannot go back stays, with a warning.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8))
        >>> type(fusednorm.revert(fusednorm.convert(model))[0]) is torch.nn.LayerNorm
        True
    """
    for name, module in _named_modules("revert", model):
        if not isinstance(module, modules.Fused | adapters.Adapted):
            continue
        if obstacle := _obstacle_to_reverting(module):
            warnings.warn(f"fusednorm.revert kept {name or 'the model'}: {obstacle}", stacklevel=2)
        else:
            _change_class(module, original_class(type(module)))
            vars(module).pop("_contiguous_on_cuda", None)
    return model

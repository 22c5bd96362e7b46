"""Swaps a model's norms for fusednorm's and back, by changing each module's class in place."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from fusednorm import adapters, compat, liger, modules
from fusednorm.conversion.choosing import can_change_class, held_forwards, named_modules, verdicts
from fusednorm.recompute.dropping import NORMS_ONLY, after_forward

Model = TypeVar("Model", bound=nn.Module)
Exclusion = str | type | nn.Module


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    held = [] if liger.has_patched(module) else held_forwards(module)
    modules.change_class(module, kind)
    vars(module).update({name: MethodType(kind.forward, module) for name in held})


def excluded_by(model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> set[nn.Module]:
    """With all that they hold."""
    named = list(nn.Module.named_modules(model, remove_duplicate=False))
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
        chosen.update(member for module in found for member in compat.members_of(module))
    return chosen


def _obstacle_to_reverting(module: nn.Module) -> str | None:
    options = [option for option in ("weight_offset", "out_dtype") if getattr(module, option, None)]
    if options and not isinstance(module, adapters.Adapted):
        return f"torch.nn has no {' or '.join(options)}"
    if compat.original_class(type(module)) is type(module):
        was_replaced = compat.has_a_class_of_its_own(module)
        return "its class has since been replaced, as parametrize and fully_shard do" if was_replaced else None
    if not can_change_class(module):
        return "forward was replaced on this instance, and may call the fused one"
    return "its own class would not synchronise" if "_synchronised_over" in vars(module) else None


def _give_back(caller: str, name: str, module: nn.Module) -> None:
    """Takes the module off the kernels, or warns that it stays on them. Either way it is no longer recomputed."""
    vars(module).pop(compat.RECOMPUTES, None)
    if not isinstance(module, modules.Fused | adapters.Adapted):
        return
    if obstacle := _obstacle_to_reverting(module):
        warnings.warn(f"fusednorm.{caller} kept {name or 'the model'}: {obstacle}", stacklevel=3)
    else:
        _change_class(module, compat.original_class(type(module)))
        vars(module).pop("_contiguous_on_cuda", None)


def convert(model: Model, *, exclude: Exclusion | Iterable[Exclusion] = (), recompute: bool = False) -> Model:
    """Swap every norm that fusednorm recognises, in place, and return the model.

    Only each module's class changes, so parameters, hooks, sharing, optimizers and wrappers are untouched.
    `exclude` leaves modules alone, with all that they hold: by name (`*` is a wildcard), class or class name.
    Any that an earlier call converted are given back.

    With `recompute`, the results of norms, activations and gated products are not kept for backward but rebuilt.
    Gradients keep the same bits. No update of running statistics and no collective is repeated.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8))
        >>> type(fusednorm.convert(model)[0]) is fusednorm.LayerNorm
        True
    """
    if not isinstance(recompute, bool):
        raise TypeError(f"convert: recompute must be True or False, not {recompute!r}")
    found = list(verdicts("convert", model))
    excluded = excluded_by(model, exclude)
    # A module that fuses the norm inside it would bypass that norm's exclusion.
    chosen = [verdict for verdict in found if excluded.isdisjoint(compat.members_of(verdict.module))]
    swaps = [(verdict.module, verdict.new_class) for verdict in chosen if verdict.new_class]
    fused_now = [verdict.module for verdict in chosen if verdict.is_fused or verdict.new_class]
    to_give_back: list[tuple[str, nn.Module]] = [
        (name, module)
        for name, module in named_modules("convert", model)
        if isinstance(module, modules.Fused | adapters.Adapted) and not excluded.isdisjoint(compat.members_of(module))
    ]
    for name, module in to_give_back:
        _give_back("convert", name, module)
    for module in excluded:
        if not isinstance(module, modules.Fused | adapters.Adapted):
            vars(module)[compat.EXCLUDED] = True
    for module, fused in swaps:
        vars(module).pop(compat.EXCLUDED, None)
        _change_class(module, fused)
        if isinstance(module, modules.GroupNorm):
            module._contiguous_on_cuda = True
    # In autograd's graph, an excluded module shows only by a norm in it. If one has none, it could be anywhere.
    norms = {verdict.module for verdict in found if verdict.finding.is_norm or verdict.finding.formula}
    inner = {child for module in excluded for child in module.children()}
    mark = NORMS_ONLY if any(norms.isdisjoint(compat.members_of(module)) for module in excluded - inner) else True
    for module in fused_now:
        if recompute or (mark == NORMS_ONLY and compat.RECOMPUTES in vars(module)):
            vars(module)[compat.RECOMPUTES] = mark
    if not swaps and not to_give_back and not (recompute and fused_now):
        cause = "its norms were all skipped or excluded" if found else "it has no norm that fusednorm knows"
        cause = "its norms are fused already" if any(verdict.is_fused for verdict in found) else cause
        message = (
            f"fusednorm.convert converted nothing in {type(model).__name__}: {cause}; see fusednorm.explain(model)"
        )
        warnings.warn(message, stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert` in place, and return the model. A norm that cannot go back stays, with a warning.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8))
        >>> type(fusednorm.revert(fusednorm.convert(model))[0]) is torch.nn.LayerNorm
        True
    """
    for name, module in named_modules("revert", model):
        vars(module).pop(compat.EXCLUDED, None)
        for key in [key for key, hook in compat.forward_hooks(module).items() if hook is after_forward]:
            del compat.forward_hooks(module)[key]
        _give_back("revert", name, module)
    return model

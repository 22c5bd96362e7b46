"""Says what `convert` has done with a model's norms, or would do."""

from collections import defaultdict
from typing import cast

from torch import nn

from fusednorm import adapters, compat
from fusednorm.conversion.choosing import Verdict, verdicts
from fusednorm.graph.forward import obstacle_for
from fusednorm.tables import aligned

_FAST_PATH = "; but in eval under no_grad, torch's fast path for the layer does not call it"


class _Table(str):
    """A string that a notebook or a prompt shows as a table."""

    def __repr__(self) -> str:
        return str(self)


def _obstacle(module: adapters.Adapted) -> str | None:
    if (check := module._converted_forward.check) is None:
        return obstacle_for(cast(nn.Module, module))
    return check.difference and f"its adapter differs: {check.difference}"


def _as_it_runs(verdict: Verdict) -> Verdict:
    if not (isinstance(verdict.module, adapters.Adapted) and (obstacle := _obstacle(verdict.module))):
        return verdict
    finding = verdict.finding._replace(formula=None, reason=f"runs as it was written, since {obstacle}")
    return verdict._replace(finding=finding, is_fused=False)


def _status(verdict: Verdict, bypassed: set[nn.Module]) -> str:
    finding = verdict.finding
    if finding.formula is None:
        return f"skipped: {finding.reason}"
    status = f"fused: {finding.formula}" if verdict.is_fused else f"would be converted: {finding.formula}"
    if not finding.is_whole:
        return f"in part: only its {finding.formula} {'runs' if verdict.is_fused else 'would run'} on a kernel"
    return status + _FAST_PATH if verdict.module in bypassed else status


def explain(model: nn.Module) -> str:
    """A table of the norms by class, each with the formula that was found or the reason that it is skipped.

    It ends in a count of the norms that are fused, or that `convert` would fuse. The model is not changed.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8))
        >>> fusednorm.explain(fusednorm.convert(model))
        module  class      status
        0       LayerNorm  fused: layer_norm(x)
        1 of 1 fused
    """
    found = list(map(_as_it_runs, verdicts("explain", model)))
    if not found:
        return _Table(f"{type(model).__name__} has no norm-like modules.")
    layers = [module for module in compat.members_of(model) if isinstance(module, nn.TransformerEncoderLayer)]
    bypassed = {norm for layer in layers if layer.self_attn.batch_first for norm in layer.children()}
    groups = defaultdict(list)
    for verdict in found:
        groups[type(verdict.module).__name__, _status(verdict, bypassed)].append(verdict.name or "(model)")
    rows = [("module", "class", "status")]
    for (kind, status), names in groups.items():
        rows.append((names[0], f"{kind}×{len(names)}" if len(names) > 1 else kind, status))
    norms = [verdict for verdict in found if verdict.finding.is_norm]
    whole = [verdict for verdict in norms if verdict.finding.is_whole]
    fused, waiting = sum(verdict.is_fused for verdict in whole), sum(bool(verdict.new_class) for verdict in whole)
    summary = f"{fused} of {len(norms)} fused"
    if waiting and fused:
        summary += f"; convert would fuse {waiting} more"
    elif waiting:
        summary = f"convert would fuse {waiting} of {len(norms)}"
    return _Table("\n".join([*aligned(rows), summary]))

"""Judges whether fusednorm converged like torch.nn.

Training is chaotic, so torch also differs from itself once its weights move by a rounding error. The control is such
a run, and a gap counts against fusednorm only if it is far beyond the control's.
"""

import math
import statistics
from typing import Any

from .fit import History
from .gradients import TOLERANCE, GradientGap
from .settings import Verdict

NOISES = 4  # the control is a single draw, so only this many times its gap is a sure sign
GRADIENT_NOISES = 10
FLIPPED = 1e-2  # in float32, one ReLU or one choice of an expert may go the other way
PASSED, INCONCLUSIVE, FAILED = "passed", "inconclusive", "failed"
ADVICE = "To tell, train for longer, validate on more data, or add 'seeds=[0,1,2]'"


def _check(name: str, outcome: str, detail: str, **figures: float) -> dict[str, Any]:
    return {"name": name, "passed": outcome == PASSED, "outcome": outcome, "detail": detail, **figures}


def _is_finite(history: History) -> bool:
    return all(map(math.isfinite, [*history.train_loss, *(loss for _, loss, _ in history.validation)]))


def _has_diverged(control: History, baseline: History) -> bool:
    """Its gap would then excuse any other."""
    if not _is_finite(control):
        return True
    return control.validation[-1][1] > 2 * max(baseline.validation[-1][1], baseline.train_loss[0])


def _noise(control: History, baseline: History) -> float:
    """One gap may be small by chance, so this also takes those before it, and the gap's standard error."""
    gaps = [abs(a[1] - b[1]) for a, b in zip(control.validation, baseline.validation, strict=True)]
    by_part = [a - b for a, b in zip(control.loss_by_part, baseline.loss_by_part, strict=False)]
    return max(*gaps[len(gaps) * 2 // 3 :], math.hypot(*by_part))


def _convergence(histories: dict[str, list[History]], control: History, rule: Verdict) -> dict[str, Any]:
    fused, baseline = ([run.validation[-1][1] for run in histories[norm]] for norm in ("fused", "torch"))
    gap, seeds = statistics.fmean(fused) - statistics.fmean(baseline), len(baseline)
    has_diverged = _has_diverged(control, histories["torch"][0])
    noise = math.inf if has_diverged else _noise(control, histories["torch"][0]) / math.sqrt(seeds)
    allowed, basis = rule.tolerance, "a fixed tolerance for one seed"
    if seeds > 1:
        spread = statistics.stdev(baseline)
        allowed, basis = max(rule.spreads * spread, rule.floor), f"torch's spread over {seeds} seeds is {spread:.4f}"
    excess = gap if rule.allow_better else abs(gap)
    outcome = PASSED if max(excess, noise) <= allowed else INCONCLUSIVE
    outcome = FAILED if excess > max(allowed, 0 if has_diverged else NOISES * noise) else outcome
    detail = (
        f"validation loss differs by {gap:+.4f}, allowed {'+' if rule.allow_better else '±'}{allowed:.4f} ({basis}); "
    )
    detail += "the control diverged" if has_diverged else f"rounding alone moves torch's by {noise:.4f}"
    if outcome == INCONCLUSIVE:
        detail += f". {ADVICE}"
    return _check("convergence", outcome, detail, gap=gap, allowed=allowed, noise=noise)


def _gradients(gap: GradientGap) -> dict[str, Any]:
    if gap.obstacle is not None:
        return _check("gradients", INCONCLUSIVE, f"left out, since torch's side raised {gap.obstacle}")
    allowed = max(TOLERANCE, GRADIENT_NOISES * gap.noise)
    detail = f"{gap.precision} gradients and buffers differ by {gap.error:.1e}, allowed {allowed:.0e}"
    if allowed > TOLERANCE:
        detail += f"; the model computes in float32, where rounding alone moves torch's by {gap.noise:.1e}"
    is_chance = gap.precision == "float32" and gap.error <= FLIPPED
    outcome = PASSED if gap.error <= allowed else INCONCLUSIVE if is_chance else FAILED
    return _check("gradients", outcome, detail, error=gap.error)


def judge(
    histories: dict[str, list[History]], control: History | None, gradients: GradientGap | None, rule: Verdict
) -> dict[str, Any]:
    diverged = [norm for norm, runs in histories.items() if not all(map(_is_finite, runs))]
    detail = f"non-finite loss with {' and '.join(diverged)}" if diverged else "every loss is finite"
    checks = [_check("finite", FAILED if diverged else PASSED, detail)]
    if gradients is not None:
        checks.append(_gradients(gradients))
    if control is not None and not diverged:
        checks.append(_convergence(histories, control, rule))
    outcome = max((check["outcome"] for check in checks), key=[PASSED, INCONCLUSIVE, FAILED].index)
    return {"passed": outcome == PASSED, "outcome": outcome, "checks": checks}

"""Judges whether fusednorm converged like torch.nn."""

import math
import statistics
from typing import Any

from .fit import History
from .settings import Verdict

GRADIENT_TOLERANCE = 1e-6


def _check(name: str, passed: bool, detail: str, **figures: float) -> dict[str, Any]:
    return {"name": name, "passed": passed, "detail": detail, **figures}


def _is_finite(history: History) -> bool:
    return all(map(math.isfinite, [*history.train_loss, *(loss for _, loss, _ in history.validation)]))


def _convergence(fused: list[float], baseline: list[float], rule: Verdict) -> dict[str, Any]:
    gap = statistics.fmean(fused) - statistics.fmean(baseline)
    if len(baseline) > 1:
        spread = statistics.stdev(baseline)
        allowed, basis = (
            max(rule.spreads * spread, rule.floor),
            f"torch's spread over {len(baseline)} seeds is {spread:.4f}",
        )
    else:
        allowed, basis = rule.tolerance, "one seed, so a fixed tolerance"
    passed = gap <= allowed if rule.allow_better else abs(gap) <= allowed
    sign = "+" if rule.allow_better else "±"
    detail = f"validation loss differs by {gap:+.4f}, allowed {sign}{allowed:.4f} ({basis})"
    return _check("convergence", passed, detail, gap=gap, allowed=allowed)


def judge(histories: dict[str, list[History]], gradient_error: float | None, rule: Verdict) -> dict[str, Any]:
    diverged = [norm for norm, runs in histories.items() if not all(map(_is_finite, runs))]
    detail = f"non-finite loss with {' and '.join(diverged)}" if diverged else "every loss is finite"
    checks = [_check("finite", not diverged, detail)]
    if gradient_error is not None:
        detail = f"float64 gradients differ by {gradient_error:.1e}, allowed {GRADIENT_TOLERANCE:.0e}"
        checks.append(_check("gradients", gradient_error <= GRADIENT_TOLERANCE, detail, error=gradient_error))
    if len(histories) == 2 and not diverged:
        fused, baseline = ([run.validation[-1][1] for run in histories[norm]] for norm in ("fused", "torch"))
        checks.append(_convergence(fused, baseline, rule))
    return {"passed": all(check["passed"] for check in checks), "checks": checks}

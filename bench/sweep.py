"""task=sweep: times each Triton launch rule at half and at twice its value."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from fusednorm.measuring import describe
from fusednorm.ops.cache import forget_plans
from fusednorm.train.records import write_json
from fusednorm.train.settings import UsageError
from fusednorm.train.tables import Page

from .settings import Settings
from .speed import ERROR_LIMITS
from .timing import SPEEDUP, Sampler, eager_sampler, graph_sampler, interleave, mean_speedup, speedup_of
from .workloads import DTYPES, OPS, Workload


def _trials(for_rows: bool) -> dict[str, Any]:
    from fusednorm.kernels.triton.plans import Rules

    current = Rules()
    trials = {"current": current}
    for rule in (field.name for field in fields(Rules) if field.name.startswith("channel") != for_rows):
        value = getattr(current, rule)
        for other in (value // 2, value * 2) if value > 1 else (2, 3):
            trials[f"{rule}={other}"] = replace(current, **{rule: other})
    return trials


@contextmanager
def use_rules(trial: Any) -> Iterator[None]:
    from fusednorm.kernels.triton import plans

    previous, plans.rules = plans.rules, trial
    forget_plans()
    try:
        yield
    finally:
        plans.rules = previous
        forget_plans()


def _sampler(work: Workload, mode: str, rules: Any, limit: float) -> Sampler:
    with use_rules(rules):
        step = work.step(work.op.fused, mode)
        if not (error := work.error(step())) <= limit:
            raise ArithmeticError(f"wrong result: off by {error:.2g}")
        if work.device.type == "cuda":
            return graph_sampler(step)  # the graph keeps these launches
        sample = eager_sampler(step, work.device)

    def sample_with_rules() -> float:
        with use_rules(rules):
            step()  # plans again
            return sample()

    return sample_with_rules


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    if results["backend"] != "triton":
        raise UsageError(
            "task=sweep tunes the Triton kernels: it needs a GPU, or FUSEDNORM_BACKEND=triton TRITON_INTERPRET=1"
        )
    rows, gains = results.setdefault("rows", []), defaultdict(list)
    for op, shape, dtype in settings.cases():
        work = Workload(OPS[op], shape, DTYPES[dtype], settings.torch_device(), settings.cache_mb * 2**20)
        samplers, failures = {}, {}
        for name, rules in _trials(for_rows=op.endswith(("layer_norm", "rms_norm")) and "nchw" not in op).items():
            try:
                samplers[name] = _sampler(work, settings.modes[-1], rules, ERROR_LIMITS[dtype])
            except Exception as error:
                failures[name] = describe(error)
        times, dropped = interleave(samplers, settings.rounds)
        rows.append({"op": op, "shape": shape.name, "dtype": dtype, "times": times, "failures": failures | dropped})
        write_json(page.folder / "results.json", results)
        for name, failure in rows[-1]["failures"].items():
            page.paragraph(f"{op} {shape.name} {dtype}: {name} failed: {failure}")
        for name in times.keys() - {"current"} if "current" in times else ():
            gains[name].append((times["current"], times[name]))
        del work, samplers
    results["summary"] = {name: mean_speedup(pairs).value for name, pairs in gains.items()}
    page.paragraph("Over the current rules in fusednorm/kernels/triton/plans.py, as a geometric mean.")
    page.table("rule".ljust(32), SPEEDUP, "worst", "best ")
    for name in sorted(gains, key=results["summary"].get, reverse=True):
        ratios = [speedup_of(*pair).value for pair in gains[name]]
        page.row(name, mean_speedup(gains[name]), f"{min(ratios):.3f}", f"{max(ratios):.3f}")
    return all("current" in row["times"] for row in rows)

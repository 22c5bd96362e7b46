"""task=tune and task=sweep: times other values of each Triton launch rule, one rule at a time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fusednorm.measuring import describe
from fusednorm.ops.plans import forget_plans
from fusednorm.tables import Page
from fusednorm.train.records import write_json
from fusednorm.train.settings import UsageError

from .settings import Settings
from .shapes import Shape, written
from .speed import ERROR_LIMITS
from .timing import SPEEDUP, Sampler, eager_sampler, graph_sampler, interleave, mean_speedup, speedup_of
from .workloads import DTYPES, OPS, Workload

if TYPE_CHECKING:  # the other tasks run without Triton
    from fusednorm.kernels.triton.rules import Rules

TUNING_SECONDS = 240  # no trial starts later
# A value is kept if it clearly gains this much in the mean, and costs no shape more than that.
LEAST_GAIN, MOST_LOSS = 0.02, 0.05
# These trade launches for passes over memory, so the host's time counts too.
TIMED_EAGERLY = ("owned_longest", "paired_largest")


class Family(NamedTuple):
    """The rules that begin with `prefixes`, and the calls that they are timed on."""

    prefixes: tuple[str, ...]
    mode: str
    cases: list[tuple[str, Shape, str]]


def _tuning_families(on_gpu: bool) -> list[Family]:
    def family(prefixes: str, mode: str, op: str, sizes: str) -> Family:
        texts = sizes.split() if on_gpu else ["4x8x2x2"]
        shapes = [next(shape for shape in written(text) or () if shape.kind in OPS[op].kinds) for text in texts]
        return Family(tuple(prefixes.split()), mode, [(op, shape, "bf16") for shape in shapes])

    rows = "131072x256 32768x768 8192x4096 4096x8192"
    return [
        family("forward", "forward", "layer_norm", rows),
        family("backward widest_backward", "train", "layer_norm", rows),
        family("channel", "train", "batch_norm", "64x256x56x56 64x256x56x56_nhwc 256x1024x14x14_nhwc"),
        family("owned paired", "train", "batch_norm", "32x64x56x56 32x512x28x28_nhwc 32x1024x14x14 32x512x7x7_nhwc"),
        family("widest_forward stream", "forward", "layer_norm", "2048x16384 512x65536"),
    ]


def _swept_families(settings: Settings) -> list[Family]:
    rows = [case for case in settings.cases() if case[1].kind in ("rows", "tokens", "heads") and "norm" in case[0]]
    channels = [case for case in settings.cases() if case not in rows]
    families = [
        Family(("forward", "backward", "widest", "stream"), settings.modes[-1], rows),
        Family(("channel", "owned", "paired"), settings.modes[-1], channels),
    ]
    return [family for family in families if family.cases]


@contextmanager
def _in_force(rules: "Rules") -> Iterator[None]:
    from fusednorm.kernels.triton import cards

    previous, cards.on_trial = cards.on_trial, rules
    forget_plans()
    try:
        yield
    finally:
        cards.on_trial = previous
        forget_plans()


def _error(work: Workload, mode: str, rules: "Rules") -> float:
    with _in_force(rules):
        return work.error(work.step(work.op.fused, mode)())


def _sampler(work: Workload, mode: str, rules: "Rules", eagerly: bool) -> Sampler:
    with _in_force(rules):
        step = work.step(work.op.fused, mode)
        if work.device.type == "cuda" and not eagerly:
            return graph_sampler(step)  # the graph keeps these launches
        sample = eager_sampler(step, work.device)

    def sample_with_rules() -> float:
        with _in_force(rules):
            step()  # plans again
            return sample()

    return sample_with_rules


def _trial(
    works: dict[Workload, float], mode: str, current: "Rules", rule: str, value: int, rounds: int
) -> dict[str, Any]:
    """`works` holds the largest error that each may have."""
    other, pairs = replace(current, **{rule: value}), []
    try:
        for work, limit in works.items():
            if not (error := _error(work, mode, other)) <= limit:
                raise ArithmeticError(f"wrong result: off by {error:.2g}")
            contenders = {"current": current, "other": other}
            times, failures = interleave(
                {name: _sampler(work, mode, rules, rule in TIMED_EAGERLY) for name, rules in contenders.items()}, rounds
            )
            if failures:
                return {"failure": failures.popitem()[1]}
            pairs.append((times["current"], times["other"]))
    except Exception as error:  # a card may lack the registers or the shared memory for it
        return {"failure": describe(error)}
    gain, worst = mean_speedup(pairs), min(speedup_of(*pair).value for pair in pairs)
    wins = gain.is_clear and gain.value >= 1 + LEAST_GAIN and worst >= 1 - MOST_LOSS
    return {"speedup": gain, "worst": worst, "wins": wins}


def _workloads(family: Family, rules: "Rules", settings: Settings) -> dict[Workload, float]:
    works = {}
    for op, shape, dtype in family.cases:
        work = Workload(OPS[op], shape, DTYPES[dtype], settings.torch_device(), settings.cache_mb * 2**20)
        if not (error := _error(work, family.mode, rules)) <= ERROR_LIMITS[dtype]:
            raise ArithmeticError(f"with the present rules, {op} of {shape.name} is off by {error:.2g}")
        works[work] = 2 * error + 1e-6  # another order of sums rounds differently, but no worse
    return works


def _search(
    families: list[Family], rules: "Rules", seconds: float, settings: Settings, results: dict[str, Any], page: Page
) -> Iterator["Rules"]:
    """Yields the rules after each gain, on which the later trials build."""
    from fusednorm.kernels.triton.rules import CHOICES

    deadline, rows = time.monotonic() + seconds, results.setdefault("rows", [])
    page.table("rule".ljust(20), "from    ", "to      ", SPEEDUP, "worst shape", "outcome")
    for family in families:
        works = _workloads(family, rules, settings)
        for rule in (name for name in CHOICES if name.startswith(family.prefixes)):
            for value in [value for value in CHOICES[rule] if value != getattr(rules, rule)]:
                if time.monotonic() > deadline:
                    page.paragraph("Time is up. Another run gets further, since Triton has cached these kernels.")
                    return
                row = {"rule": rule, "from": getattr(rules, rule), "to": value}
                rows.append(row := row | _trial(works, family.mode, rules, rule, value, settings.rounds))
                write_json(page.folder / "results.json", results)
                cells = [row["speedup"], f"{row['worst']:.2f}"] if "speedup" in row else "--"
                page.row(rule, row["from"], value, *cells, row.get("failure") or ("wins" if row["wins"] else ""))
                if row.get("wins"):
                    yield (rules := replace(rules, **{rule: value}))
        del works


def _kind_of_card(settings: Settings, results: dict[str, Any]) -> str:
    if results["backend"] != "triton":
        raise UsageError(
            f"task={settings.task} times the Triton kernels: it needs a GPU, "
            "or FUSEDNORM_BACKEND=triton TRITON_INTERPRET=1 for a rehearsal"
        )
    from fusednorm.kernels.triton import occupancy

    return occupancy.gpu(0 if results["on_gpu"] else -1).name


def sweep(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    kind = _kind_of_card(settings, results)
    from fusednorm.kernels.triton import cards

    rules = cards.rules_for(kind)
    found = [rules, *_search(_swept_families(settings), rules, math.inf, settings, results, page)]
    results["rules"] = cards.as_record(kind, found[-1])["rules"]
    return True


def tune(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    kind = _kind_of_card(settings, results)
    from fusednorm.kernels.triton import cards

    path, rules = cards.rules_file(kind), cards.rules_for(kind)

    def save(rules: "Rules") -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, record := cards.as_record(kind, rules))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}. Set FUSEDNORM_RULES_DIR.") from error
        cards.rules_for.cache_clear()
        forget_plans()
        results["rules"] = record["rules"]

    save(rules)  # so a folder that cannot be written is known before the trials
    for better in _search(_tuning_families(results["on_gpu"]), rules, TUNING_SECONDS, settings, results, page):
        save(better)
    changes = ", ".join(f"{name}={value}" for name, value in results["rules"].items()) or "the defaults"
    page.paragraph(f"The rules for {kind} are {changes}. They are in {path}; delete it to undo the tuning.")
    return True

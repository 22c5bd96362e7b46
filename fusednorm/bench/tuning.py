"""task=tune: for each class of calls, times the configs next to the present one, and keeps those that win."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig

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
    from fusednorm.kernels.triton.cards import Rules
    from fusednorm.kernels.triton.configs import Key

TUNING_SECONDS = 240  # no trial starts later, unless the user chose the calls
# A config is kept if it clearly gains this much in the mean, and costs no shape of its class more than that.
LEAST_GAIN, MOST_LOSS = 0.02, 0.05
# These trade launches for passes over memory, so the host's time counts too.
TIMED_EAGERLY = {"allowed", "longest", "unpacks"}
# The commonest come first. Each line's shapes are timed together, so all of one class are on one line.
USUAL_CALLS = [
    ("layer_norm", "32768x768 32768x1024"),
    ("rms_norm", "8192x4096 8192x3072"),
    ("batch_norm", "64x256x56x56_nhwc 256x1024x14x14_nhwc"),
    ("group_norm_silu", "32x640x32x32_nhwc 64x1280x16x16_nhwc"),
    ("rms_norm", "16384x2048 32768x1024 262144x128 4096x8192"),
    ("layer_norm", "16384x2048 32768x1152 8192x4096 65536x512 131072x256 262144x96"),
    ("batch_norm", "32x512x28x28_nhwc 32x512x7x7_nhwc 64x256x56x56 32x1024x14x14 32x512x7x7"),
    ("group_norm_silu", "32x320x64x64_nhwc 32x320x64x64 32x640x32x32 2x320x64x64_nhwc 64x512x8x8"),
    ("var_mean", "32768x768 8192x4096"),
    ("layer_norm", "4096x8192 2048x16384 512x65536"),
]

Case = tuple[str, Shape, str]
Change = dict[str, int]


def _usual_cases(on_gpu: bool) -> list[list[Case]]:
    def case(op: str, text: str) -> Case:
        return op, next(shape for shape in written(text) or () if shape.kind in OPS[op].kinds), "bf16"

    if not on_gpu:
        return [[case("layer_norm", "4x8x2x2")], [case("batch_norm", "4x8x2x2")]]
    return [[case(op, text) for text in texts.split()] for op, texts in USUAL_CALLS]


def _are_calls_chosen() -> bool:
    chosen = {override.partition("=")[0] for override in HydraConfig.get().overrides.task}
    return bool(chosen & {"suite", "ops", "shapes", "dtypes"})


def changes_to_try(key: "Key", config: Any) -> Iterator[Change]:
    """Yields each field's neighbouring values; and for rows, a larger and a smaller tile at the same load."""
    from fusednorm.kernels.triton.configs import CHOICES

    choices, values = CHOICES[key.kernel], config._asdict()
    idle = ("rows", "late") if values.get("chunk") else ("chunk",)
    for name in (name for name in choices if name not in idle):
        below, above = [v for v in choices[name] if v < values[name]], [v for v in choices[name] if v > values[name]]
        yield from ({name: value} for value in below[-1:] + above[:1])
    if "rows" in choices and "rows" not in idle:
        for rows, warps in (config.rows * 2, config.warps * 2), (config.rows // 2, config.warps // 2):
            if rows in choices["rows"] and warps in choices["warps"]:
                yield {"rows": rows, "warps": warps}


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
    works: dict[Workload, float], mode: str, current: "Rules", other: "Rules", eagerly: bool, rounds: int
) -> dict[str, Any]:
    """`works` holds the largest error that each may have."""
    pairs = []
    try:
        for work, limit in works.items():
            if not (error := _error(work, mode, other)) <= limit:
                raise ArithmeticError(f"wrong result: off by {error:.2g}")
            contenders = {"current": current, "other": other}
            times, failures = interleave(
                {name: _sampler(work, mode, rules, eagerly) for name, rules in contenders.items()}, rounds
            )
            if failures:
                return {"failure": failures.popitem()[1]}
            pairs.append((times["current"], times["other"]))
    except Exception as error:  # a card may lack the registers or the shared memory for it
        return {"failure": describe(error)}
    gain, worst = mean_speedup(pairs), min(speedup_of(*pair).value for pair in pairs)
    wins = gain.is_clear and gain.value >= 1 + LEAST_GAIN and worst >= 1 - MOST_LOSS
    return {"speedup": gain, "worst": worst, "wins": wins}


def _mode_for(key: "Key") -> str:
    return "forward" if key.kernel == "rows_forward" else "train"


def _by_class(cases: list[Case], rules: "Rules", settings: Settings) -> dict["Key", dict[Workload, float]]:
    """Returns the workloads that each class of calls serves, with the largest error that each may have."""
    from fusednorm.kernels.triton import cards

    classes: dict[Key, dict[Workload, float]] = {}
    for op, shape, dtype in cases:
        work = Workload(OPS[op], shape, DTYPES[dtype], settings.torch_device(), settings.cache_mb * 2**20)
        cards.consulted.clear()
        errors = {mode: _error(work, mode, rules) for mode in ("forward", "train")}
        if not all(error <= ERROR_LIMITS[dtype] for error in errors.values()):
            raise ArithmeticError(f"with the present rules, {op} of {shape.name} is off by {errors['train']:.2g}")
        for key in sorted(cards.consulted):
            # Another order of sums rounds differently, but no worse.
            classes.setdefault(key, {})[work] = 2 * errors[_mode_for(key)] + 1e-6
    return classes


def _label(key: "Key") -> str:
    from fusednorm.kernels.triton.configs import LARGE

    size = "large" if key.size == LARGE else f"to {key.size}"
    return " ".join(filter(None, [key.kernel, key.norm, key.precision, key.fusion, size if key.size else ""]))


def _spelt(change: Change) -> str:
    return ", ".join(f"{name}={value}" for name, value in change.items())


def _search(
    groups: list[list[Case]], rules: "Rules", seconds: float, settings: Settings, results: dict[str, Any], page: Page
) -> Iterator["Rules"]:
    """Yields the rules after each gain, on which the later trials build."""
    from fusednorm.kernels.triton.cards import Card

    deadline, rows = time.monotonic() + seconds, results.setdefault("rows", [])
    page.table("calls".ljust(40), "change".ljust(20), SPEEDUP, "worst shape", "outcome")
    for cases in groups:
        for key, works in _by_class(cases, rules, settings).items():
            for change in changes_to_try(key, Card(0, rules).config(key)):
                if time.monotonic() > deadline:
                    page.paragraph("Time is up. Another run gets further, since Triton has cached these kernels.")
                    return
                other = rules | {key: rules.get(key, {}) | change}
                eagerly = not TIMED_EAGERLY.isdisjoint(change)
                row = _trial(works, _mode_for(key), rules, other, eagerly, settings.rounds)
                rows.append({"calls": key._asdict(), "change": change, **row})
                write_json(page.folder / "results.json", results)
                cells = [row["speedup"], f"{row['worst']:.2f}"] if "speedup" in row else "--"
                page.row(_label(key), _spelt(change), *cells, row.get("failure") or ("wins" if row["wins"] else ""))
                if row.get("wins"):
                    yield (rules := other)


def _kind_of_card(results: dict[str, Any]) -> str:
    if results["backend"] != "triton":
        raise UsageError(
            "task=tune times the Triton kernels: it needs a GPU, "
            "or FUSEDNORM_BACKEND=triton TRITON_INTERPRET=1 for a rehearsal"
        )
    from fusednorm.kernels.triton import occupancy

    return occupancy.gpu(0 if results["on_gpu"] else -1).name


def _save(kind: str, rules: "Rules") -> None:
    from fusednorm.kernels.triton import cards

    path = cards.rules_file(kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, cards.as_record(kind, rules))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Set FUSEDNORM_RULES_DIR.") from error
    cards.rules_for.cache_clear()
    forget_plans()


def tune(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    kind = _kind_of_card(results)
    from fusednorm.kernels.triton import cards

    groups, seconds = _usual_cases(results["on_gpu"]), float(TUNING_SECONDS)
    if _are_calls_chosen():
        groups, seconds = [settings.cases()], math.inf
    present = cards.rules_for(kind)
    # The present rules are saved first, so that a folder that cannot be written is known before the trials.
    for rules in chain([present], _search(groups, present, seconds, settings, results, page)):
        results["rules"] = cards.as_record(kind, rules)["rules"]
        if settings.save:
            _save(kind, rules)
    changes = "; ".join(f"{_label(key)}: {_spelt(change)}" for key, change in rules.items()) or "the defaults"
    place = f"are in {cards.rules_file(kind)}; delete it to undo the tuning" if settings.save else "were not saved"
    page.paragraph(f"The rules for {kind} are {changes}. They {place}.")
    return True

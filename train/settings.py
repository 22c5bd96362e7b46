"""The types and limits of the config keys. Their values live in configs/."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

T = TypeVar("T")
PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed")
RATE, FINE_TUNING_RATE = 5e-3, 2e-4
CONTROL = "control"  # torch.nn again, from weights that differ by a rounding error
NOT_RECOMPUTING = "without_recomputing"  # the fused side but for that. It has the same results, so it is only timed
ONE_LINERS = {
    "convert": "fusednorm.convert(model)",
    "backend": 'torch.compile(model, backend="fusednorm")',
    "recompute": "fusednorm.recompute_norms()",
}


class UsageError(Exception):
    """A mistake in the settings or the data, shown without a traceback."""


def typed(schema: type[T], values: Any, prefix: str = "") -> T:
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))
    except MissingMandatoryValue as error:
        raise UsageError(f"{prefix}{error.full_key} needs a value") from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{prefix}{error.full_key or 'a setting'}: {str(error).splitlines()[0]}") from None


def literal(value: Any) -> Any:
    """Escapes text that OmegaConf would evaluate, in settings that it has resolved once already."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def named(schemas: Mapping[str, type[T]], values: dict[str, Any], group: str) -> T:
    """The member of a config group that its `name` key selects."""
    one_of(f"{group}.name", values.get("name"), list(schemas))
    return typed(schemas[values["name"]], {key: literal(values[key]) for key in values if key != "name"}, f"{group}.")


def one_of(key: str, value: object, options: Sequence[str]) -> None:
    if value not in options:
        raise UsageError(f"{key} must be one of {', '.join(options)}, but got {value!r}")


def at_least(least: float, prefix: str, owner: object, *keys: str) -> None:
    for key in keys:
        if not getattr(owner, key) >= least:
            raise UsageError(f"{prefix}{key} must be at least {least}, but got {getattr(owner, key)}")


def finite(prefix: str, owner: object, *keys: str) -> None:
    for key in keys:
        if not math.isfinite(getattr(owner, key)):
            raise UsageError(f"{prefix}{key} must be finite, but got {getattr(owner, key)}")


def integers(key: str, values: Sequence[object], least: int, below: int) -> None:
    if not values or not all(isinstance(value, int) and least <= value < below for value in values):
        raise UsageError(f"{key} must list integers from {least} to {below - 1}, but got {values}")


def briefly(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


@dataclass
class Trainer:
    accelerator: str
    devices: int
    num_nodes: int
    precision: str
    max_steps: int
    eval_every: int
    workers: int

    def __post_init__(self) -> None:
        one_of("trainer.accelerator", self.accelerator, ("auto", "cpu", "gpu", "cuda"))
        one_of("trainer.precision", self.precision, PRECISIONS)
        at_least(1, "trainer.", self, "devices", "num_nodes", "max_steps", "eval_every")
        at_least(0, "trainer.", self, "workers")


@dataclass
class Norm:
    names: list[str]

    def __post_init__(self) -> None:
        if sorted(map(str, self.names)) not in (["fused"], ["torch"], ["fused", "torch"]):
            raise UsageError(f"norm.names must list fused, torch or both, but got {self.names}")


@dataclass
class Optimizer:
    lr: float | None
    weight_decay: float

    def __post_init__(self) -> None:
        given = ["weight_decay"] if self.lr is None else ["weight_decay", "lr"]
        at_least(0, "optimizer.", self, *given)
        finite("optimizer.", self, *given)


@dataclass
class Timing:
    warmup_steps: int
    steps: int

    def __post_init__(self) -> None:
        at_least(1, "timing.", self, "warmup_steps", "steps")


@dataclass
class Verdict:
    tolerance: float
    spreads: float
    floor: float
    allow_better: bool

    def __post_init__(self) -> None:
        at_least(0, "verdict.", self, "tolerance", "spreads", "floor")


@dataclass
class Settings:
    model: dict[str, Any]
    data: dict[str, Any]
    norm: Norm
    trainer: Trainer
    optimizer: Optimizer
    timing: Timing
    verdict: Verdict
    seeds: list[int]
    batch_size: int
    channels_last: bool
    compile: bool
    resume: str | None
    init_from: str | None
    one_liners: list[str] | None = None

    def __post_init__(self) -> None:
        at_least(1, "", self, "batch_size")
        if self.optimizer.lr is None:
            self.optimizer.lr = FINE_TUNING_RATE if self.model.get("pretrained") else RATE
        integers("seeds", self.seeds, 0, 2**64)
        if len(set(self.seeds)) < len(self.seeds):
            raise UsageError(f"seeds must list different integers, but got {self.seeds}")
        if self.one_liners is None:
            return
        for name in self.one_liners:
            one_of("one_liners", name, list(ONE_LINERS))
        if not {"convert", "backend"} & set(self.one_liners):
            raise UsageError("one_liners must have convert or backend, or no norm would be fusednorm's")
        if self.compile and "backend" in self.one_liners:
            raise UsageError("compile=true uses Inductor, so one_liners cannot have backend")

    def chosen_one_liners(self) -> list[str]:
        """None of them for a built-in model with its hand-placed fusions."""
        if self.one_liners is not None:
            return [name for name in ONE_LINERS if name in self.one_liners]
        if "_target_" not in self.model:
            return []
        return ["convert"] if self.compile else ["convert", "backend"]

    def fits(self) -> list[tuple[str, int]]:
        """The side and the seed of each training."""
        control = [(CONTROL, self.seeds[0])] if len(self.norm.names) == 2 else []
        return [(norm, seed) for seed in self.seeds for norm in self.norm.names] + control

    def one_liners_of(self, side: str) -> list[str]:
        if side == NOT_RECOMPUTING:
            return [name for name in self.chosen_one_liners() if name != "recompute"]
        return self.chosen_one_liners() if side == "fused" else []

    def timed_sides(self) -> list[str]:
        """A comparison also shows what recomputing costs and saves."""
        if len(self.norm.names) == 2 and "recompute" in self.chosen_one_liners():
            return ["torch", NOT_RECOMPUTING, "fused"]
        return sorted(self.norm.names, reverse=True)

    def lines_of_code(self, side: str = "fused") -> list[str]:
        """Returns what a user would write to get that side."""
        chosen = self.one_liners_of(side)
        if not {"convert", "recompute"} <= set(chosen):
            return [ONE_LINERS[name] for name in chosen]
        others = [ONE_LINERS["backend"]] if "backend" in chosen else []
        return ["fusednorm.convert(model, recompute=True)", *others]

"""The types and limits of fusednorm-bench's config keys, and the cases they select."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from fusednorm.train.settings import UsageError, at_least, one_of

from .public_models import MODELS
from .shapes import SHAPES, Shape, written
from .workloads import DTYPES, OPS

CONTENDERS = ("fused", "torch", "compile", "liger")
SETUPS = (
    *("torch", "convert", "recompute", "fused", "fused_recompute", "checkpointing", "selective"),
    *("compile", "compile_convert", "compile_recompute", "compile_budget", "compile_no_layout"),
    *("compile_convert_no_layout", "fused_graphs", "compile_graphs", "liger", "liger_convert", "liger_recompute"),
)


def _matching(key: str, patterns: list[str], options: Iterable[str], hint: str = "") -> list[str]:
    names = list(dict.fromkeys(options))
    for pattern in patterns or [""]:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"{key}: {pattern!r} matches none of {', '.join(names)}{hint}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


@dataclass
class Settings:
    suite: dict[str, Any]
    task: str
    device: str
    ops: list[str]
    shapes: list[str]
    dtypes: list[str]
    modes: list[str]
    contenders: list[str]
    rounds: int
    cache_mb: int
    models: list[str]
    setups: list[str]
    precision: str
    batch_size: int | None
    channels_last: bool
    largest_batch: bool
    save: bool

    def __post_init__(self) -> None:
        one_of("task", self.task, ("speed", "models", "host", "tune", "accuracy", "coverage"))
        one_of("device", self.device, ("auto", "cpu", "cuda"))
        at_least(1, "", self, "rounds")
        if self.task == "tune" and self.save and self.rounds < 6:
            raise UsageError("task=tune needs rounds=6 or more, since fewer cannot show a clear gain")
        at_least(0, "", self, "cache_mb")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("device=cuda, but torch finds no GPU")
        self.ops = _matching("ops", self.ops, OPS)
        own = list(dict.fromkeys(text for text in self.shapes if written(text)))
        if (patterns := [text for text in self.shapes if text not in own]) or not own:
            hint = ", and is not written like 8x512x576"
            own = _matching("shapes", patterns, (shape.name for shape in SHAPES), hint) + own
        self.shapes = own
        self.dtypes = _matching("dtypes", self.dtypes, DTYPES)
        self.modes = _matching("modes", self.modes, ("forward", "train"))
        self.contenders = _matching("contenders", self.contenders, CONTENDERS)
        if not self.cases():
            raise UsageError("none of these shapes suits any of these ops")
        self.models, self.setups = _matching("models", self.models, MODELS), _matching("setups", self.setups, SETUPS)
        one_of("precision", self.precision, ("32-true", "bf16-mixed"))
        if self.batch_size is not None:
            at_least(1, "", self, "batch_size")
        if self.largest_batch and self.torch_device().type != "cuda":
            raise UsageError("largest_batch=true needs a GPU, since a CPU has no limit that can be reached safely")
        libraries = {MODELS[name].library.partition(".")[0] for name in self.models}
        if self.task == "models" and (missing := sorted(n for n in libraries if not importlib.util.find_spec(n))):
            raise UsageError(f"these models need: pip install {' '.join(missing)}; or choose others with models=[...]")

    def torch_device(self) -> torch.device:
        return torch.device("cuda" if self.device != "cpu" and torch.cuda.is_available() else "cpu")

    def cases(self) -> list[tuple[str, Shape, str]]:
        def suiting(op: str, name: str) -> list[Shape]:
            if (kinds := written(name)) is not None:
                return [shape for shape in kinds if shape.kind in OPS[op].kinds][:1]
            return [shape for shape in SHAPES if shape.name == name and shape.kind in OPS[op].kinds]

        pairs = [(op, shape) for op in self.ops for name in self.shapes for shape in suiting(op, name)]
        return [(op, shape, dtype) for op, shape in pairs for dtype in self.dtypes]

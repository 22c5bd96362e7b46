"""task=coverage: of the norm classes in installed libraries, the share that runs kernels after `convert`.

A class counts if it has "Norm" in its name, can be built and called from its signatures alone, and gives the same
output when its input is scaled. Frozen BatchNorms count too. Each is then held against its own unconverted self.
"""

import copy
import importlib
import importlib.metadata
import importlib.util
import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fusednorm
from fusednorm import compat
from fusednorm.ops.dispatch import logger
from fusednorm.ops.plans import forget_plans
from fusednorm.tables import Page

from .settings import Settings

LIBRARIES = ("transformers", "timm", "diffusers")
WIDTH = 32
SHAPES = [(2, 5, WIDTH), (2, WIDTH, 6, 4), (2, 5, 4, WIDTH), (2, WIDTH, 6), (2, WIDTH, 3, 6, 4)]
Call = tuple[list[Tensor], dict[str, Tensor]]


def norm_classes(library: str) -> Iterator[type[nn.Module]]:
    spec = importlib.util.find_spec(library)
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent
    for path in sorted(root.rglob("*.py")):
        names = re.findall(r"^class (\w*Norm\w*)\(", path.read_text(encoding="utf-8"), re.MULTILINE)
        if names and not path.name.startswith(("modular_", "dummy_")):
            with suppress(Exception):  # it needs a package that is not installed
                module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
                yield from (kind for name in names if issubclass(kind := getattr(module, name), nn.Module))


def _required(function: Any) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def _built(kind: type[nn.Module]) -> nn.Module | None:
    def guess(name: str) -> float:
        if "eps" in name:
            return 1e-6
        return 4 if "group" in name else WIDTH

    for arguments in [guess(name) for name in _required(kind.__init__)], [WIDTH], [4, WIDTH]:
        with suppress(Exception):
            module = kind(*arguments)
            with torch.no_grad():
                for tensor in *module.parameters(), *module.buffers():
                    tensor.copy_(torch.rand_like(tensor) * 0.5 + 0.25 if tensor.is_floating_point() else tensor)
            return module
    return None


def _outputs(module: nn.Module, call: Call) -> list[Tensor]:
    torch.manual_seed(0)
    return compat.tensors_in(module(*call[0], **call[1]))


def _call_as_a_norm(module: nn.Module) -> Call | None:
    """Arguments that it accepts, if it then ignores the scale of the first."""
    extra = max(0, len(_required(type(module).forward)) - 1)
    for shape in SHAPES:
        with_an_embedding = [*[shape] * (extra - 1), (2, WIDTH)] if extra else []
        for others in [shape] * extra, with_an_embedding:
            for keywords in {}, {"emb": torch.randn(2, WIDTH)}:
                with suppress(Exception), torch.no_grad():
                    x, *rest = (torch.randn(size) for size in (shape, *others))
                    small, large = (_outputs(copy.deepcopy(module), ([x * k, *rest], keywords))[0] for k in (8, 64))
                    is_frozen = "Frozen" in type(module).__name__
                    if small.shape == x.shape and (
                        is_frozen or (small - large).norm() < 1e-2 * (small - small.flip(0)).norm()
                    ):
                        return [x, *rest], keywords
    return None


def _step(module: nn.Module, call: Call) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in call[0]]
    outputs = _outputs(module, (inputs, call[1]))
    loss = sum((y.float() * torch.randn(y.shape)).sum() for y in outputs)
    wanted = [*inputs, *(p for p in module.parameters() if p.requires_grad)]
    return [*outputs, *torch.autograd.grad(loss, wanted, materialize_grads=True), *module.buffers()]  # type: ignore[arg-type]


def _variants(module: nn.Module, call: Call) -> Iterator[tuple[str, nn.Module, Call, float]]:
    (x, *rest), keywords = call
    yield "float32", module, call, 2e-4
    yield "eval", copy.deepcopy(module).eval(), call, 2e-4
    yield "another layout", module, ([x.movedim(1, -1).contiguous().movedim(-1, 1), *rest], keywords), 2e-4
    halves = [t.bfloat16() for t in (x, *rest)], {name: t.bfloat16() for name, t in keywords.items()}
    yield "bfloat16", copy.deepcopy(module).bfloat16(), halves, 0.15
    yield "bfloat16 input", module, halves, 0.15


@contextmanager
def _routes() -> Iterator[io.StringIO]:
    """The log of new plans."""
    handler, level = logging.StreamHandler(log := io.StringIO()), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield log
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


def judge(module: nn.Module, call: Call) -> tuple[bool, str | None]:
    """Whether it runs kernels once converted, and how it then differs, if it does."""
    runs_kernels = False
    for label, variant, arguments, tolerance in _variants(module, call):
        try:
            want = _step(copy.deepcopy(variant), arguments)
        except Exception:  # the original does not take this one
            continue
        fused = fusednorm.convert(copy.deepcopy(variant))
        forget_plans()
        with _routes() as log:
            got = _step(fused, arguments)
        runs_kernels |= label == "float32" and " kernels" in log.getvalue().replace("no kernels", "")
        for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape) or (
                index == 0 and ours.stride() != theirs.stride()
            ):
                return runs_kernels, f"{label}: result {index} has another dtype, shape or layout"
            if not (ours.double() - theirs.double()).norm() <= tolerance * (theirs.double().norm() + 1):
                return runs_kernels, f"{label}: result {index} differs"
    return runs_kernels, None


def survey(classes: Iterator[type[nn.Module]]) -> dict[str, Any]:
    outcome: dict[str, Any] = {"fused": [], "left": {}, "wrong": {}}
    with warnings.catch_warnings(action="ignore"):
        for kind in classes:
            if (module := _built(kind)) is None or (call := _call_as_a_norm(module)) is None:
                continue
            runs_kernels, fault = judge(module, call)
            name = f"{kind.__module__}.{kind.__name__}"
            if fault is not None:
                outcome["wrong"][name] = fault
            elif runs_kernels:
                outcome["fused"].append(name)
            else:
                outcome["left"][name] = " ".join(fusednorm.explain(module).split())
    return outcome


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    found = results.setdefault("libraries", {})
    page.table("library".ljust(20), "norm classes", "run kernels", "share", "wrong")
    for library in (name for name in LIBRARIES if importlib.util.find_spec(name)):
        outcome = found[library] = survey(norm_classes(library))
        fused, total = len(outcome["fused"]), sum(map(len, outcome.values()))
        label = f"{library} {importlib.metadata.version(library)}"
        page.row(label, total, fused, f"{fused / total:.0%}", len(outcome["wrong"]))
    return not any(outcome["wrong"] for outcome in found.values())

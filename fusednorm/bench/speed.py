"""task=speed: fusednorm against its peers and a plain copy."""

import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch

from fusednorm.measuring import describe
from fusednorm.tables import Page
from fusednorm.train.records import write_json

from . import speed_plots, speed_report
from .settings import Settings
from .timing import Sampler, eager_sampler, graph_sampler, interleave
from .workloads import DTYPES, OPS, Workload

# These catch a wrong answer, not an inaccurate one: rounding alone flips some of a ReLU's signs.
ERROR_LIMITS = {"bf16": 0.2, "fp16": 0.05, "fp32": 0.005}


def _has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def _functions(work: Workload, wanted: list[str]) -> dict[str, Callable[..., Any]]:
    functions = {"fused": work.op.fused, "torch": work.op.torch}
    if "compile" in wanted:
        torch.compiler.reset()  # static shapes are its fastest form, and it allows only a few
        functions["compile"] = torch.compile(work.op.torch, dynamic=False, fullgraph=True)
    if work.op.liger and _has_liger(work.device):
        functions["liger"] = work.op.liger
    return {name: function for name, function in functions.items() if name in wanted}


def _measure(work: Workload, mode: str, limit: float, settings: Settings) -> dict[str, dict[str, Any]]:
    steps: dict[str, Callable[[], object]] = {"copy": work.copy_step()}
    entries: dict[str, dict[str, Any]] = {"copy": {}}
    for name, function in _functions(work, settings.contenders).items():
        try:
            step = work.step(function, mode)
            entries[name] = {"error": work.error(step())}
        except Exception as error:
            entries[name] = {"failure": describe(error)}
            continue
        if not entries[name]["error"] <= limit:
            entries[name]["failure"] = f"wrong result: off by {entries[name]['error']:.2g}"
            if name == "fused":  # a peer is timed all the same, or the shape would drop out of the comparison
                continue
        steps[name], entries[name]["peak_bytes"] = step, work.peak_bytes(step)
    clocks: dict[str, Callable[[Any], Sampler]] = {"eager": lambda step: eager_sampler(step, work.device)}
    if work.device.type == "cuda":
        clocks["graph"] = graph_sampler
    for clock, make_sampler in clocks.items():
        samplers = {}
        for name, call in steps.items():
            try:
                samplers[name] = make_sampler(call)
            except Exception as error:
                entries[name]["failure"] = describe(error)
        times, failures = interleave(samplers, settings.rounds)
        for name in samplers:
            entries[name] |= {clock: times[name]} if name in times else {"failure": failures[name]}
    return entries


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    device, rows = settings.torch_device(), results.setdefault("rows", [])
    peers = [name for name in settings.contenders if name != "fused" and (name != "liger" or _has_liger(device))]
    speed_report.begin(page, peers, device.type == "cuda")
    for op, shape, dtype in settings.cases():
        work = Workload(OPS[op], shape, DTYPES[dtype], device, settings.cache_mb * 2**20)
        for mode in settings.modes:
            size = shape.on(device)
            row = {"op": op, "shape": shape.name, "size": size, "elements": math.prod(size), "dtype": dtype}
            row |= {"mode": mode, "passes": work.op.passes[mode]}
            rows.append(row | {"contenders": _measure(work, mode, ERROR_LIMITS[dtype], settings)})
            write_json(page.folder / "results.json", results)
            speed_report.add(page, rows[-1], peers)
        del work
    results["summary"] = speed_report.summarize(rows)
    speed_report.end(page, rows, results["summary"])
    speed_plots.draw(results, page.folder)
    return not any("failure" in row["contenders"].get("fused", {}) for row in rows)

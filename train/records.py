"""What every results file holds: versions, hardware, and valid JSON."""

import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

import fusednorm
from fusednorm.kernels.pages import asks_for_huge_pages

RESULTS_FORMAT = 1


def own_device(on_gpu: bool) -> torch.device:
    """That of this rank. Touching another's card would open a context there, which takes its memory."""
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return torch.device("cuda", rank % torch.cuda.device_count()) if on_gpu else torch.device("cpu")


def environment(on_gpu: bool) -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "fusednorm": fusednorm.__version__,
        "torch": str(torch.__version__),
    }
    for package in "triton", "numba", "lightning", "liger-kernel":
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    hardware = {
        "device": torch.cuda.get_device_name(own_device(on_gpu)) if on_gpu else cpu,
        "cpu": cpu,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "asks_for_huge_pages": asks_for_huge_pages(),
    }
    return {"format": RESULTS_FORMAT, "versions": versions, "hardware": hardware}


def backend_label(backend: str, on_gpu: bool) -> str:
    return "triton (interpreted)" if backend == "triton" and not on_gpu else backend


def write_exactly(path: Path, values: dict[str, Any]) -> None:
    """Write whole or not at all. NaN and infinity are kept, in a form that Python reads back."""
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(values, indent=2) + "\n")
    draft.replace(path)


def write_json(path: Path, results: dict[str, Any]) -> None:
    """Write null for NaN and infinity, which JSON lacks."""
    write_exactly(path, json.loads(json.dumps(results), parse_constant=lambda _: None))

"""Finds out whether Triton can build and launch on a GPU, before a norm depends on it."""

import os
import shutil

import torch
import triton
import triton.language as tl

from fusednorm import compat
from fusednorm.kernels.triton.launch import Build, Launcher, kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.welford import root, row_sum


@kernel
def probe_kernel(x: tl.tensor, count: tl.int64, shift: tl.float64) -> None:
    """Has the instructions that old cards lack. With a count of 0 it touches no memory."""
    at = tl.arange(0, 256)[None, :]
    value = load(x + at, at < count, tl.float32)
    store(x + at, value + root(row_sum(value) + tl.full((), shift, tl.float32)), at < count)


_probe = Launcher(probe_kernel)
with compat.real_tensors():  # this module may first be imported while a model is being traced
    _NOTHING = torch.empty(0, dtype=torch.bfloat16, device="cpu")


def _has_c_compiler() -> bool:
    # A warm cache can carry the probe past a missing compiler, which a later kernel would then need.
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return triton.knobs.build.impl is not None or any(map(shutil.which, names))


def build_obstacle(index: int) -> str | None:
    if not _has_c_compiler():
        return "Triton needs a C compiler, and finds none; install gcc or clang, or set CC"
    try:
        build = Build(_probe, index, 4, (torch.bfloat16,), ())
        if torch.version.hip is None:
            with torch.cuda.device(index):
                build.bind(1, count=0, shift=0.0)(_NOTHING)
    except Exception as error:  # the compiler, ptxas and the driver each raise their own kinds
        cause = " ".join(str(error).split())[-300:]
        return f"Triton {triton.__version__} cannot build for this GPU: {type(error).__name__}: {cause}"
    return None


def obstacle(device: torch.device) -> str | None:
    if device.type == "cuda":
        # With no GPU the tensor is fake, and nothing will be launched.
        return None if _probe.interpreted or not torch.cuda.is_available() else build_obstacle(device.index)
    if device.type == "cpu" and _probe.interpreted:
        return None
    return (
        f"the input is on {device}; it needs a CUDA tensor, "
        "or a CPU tensor with TRITON_INTERPRET=1 set before Triton is imported"
    )

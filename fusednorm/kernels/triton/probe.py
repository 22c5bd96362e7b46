"""Finds out whether Triton can build and launch on a GPU, before a norm depends on it."""

import logging
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

from fusednorm.kernels.triton.launch import Build, DirectKernel, Launcher, direct_devices, kernel
from fusednorm.kernels.triton.memory import load, store
from fusednorm.kernels.triton.welford import root, row_sum

_COUNT, _SHIFT, _FACTOR = 200, 56.0, 3
logger = logging.getLogger("fusednorm")


@kernel
def probe_kernel(
    x: tl.tensor, absent: tl.tensor, y: tl.tensor, count: tl.int64, shift: tl.float64, FACTOR: tl.constexpr
) -> None:
    """Has every kind of argument, and the instructions that old cards lack."""
    at = tl.arange(0, 256)[None, :]
    value = load(x + at, at < count, tl.float32)
    store(y + at, value * FACTOR + root(row_sum(value) + tl.full((), shift, tl.float32)), at < count)


_probe = Launcher(probe_kernel)


def _has_c_compiler() -> bool:
    # A warm cache can carry the probe past a missing compiler, which a later kernel would then need.
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return triton.knobs.build.impl is not None or any(map(shutil.which, names))


def _check_a_launch(build: Build, device: torch.device, directly: bool) -> None:
    x = torch.ones(256, dtype=torch.bfloat16, device=device)
    y, again, bound = torch.zeros_like(x), torch.zeros_like(x), build.bind(1, directly, count=_COUNT, shift=_SHIFT)
    joined = DirectKernel.joined([(bound, (0, None, 1))])
    with torch.cuda.device(build.device):
        bound(x, None, y)
        if joined is None or not joined((x, again)):
            again = y
    if not y.tolist() == again.tolist() == [_FACTOR + math.sqrt(_COUNT + _SHIFT)] * _COUNT + [0] * (len(y) - _COUNT):
        raise ArithmeticError("a test kernel computed a wrong value")


def _choose_the_launcher(build: Build, device: torch.device) -> None:
    """The direct launch relies on Triton's internals, so it is used only once it has been seen to work."""
    if torch.version.hip is None:  # AMD builds also depend on the size of each tensor's storage
        try:
            _check_a_launch(build, device, directly=True)
            return direct_devices.add(build.device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.warning("fusednorm uses the slower, public launch of Triton %s: %r", triton.__version__, error)
    _check_a_launch(build, device, directly=False)


def build_obstacle(device: torch.device, is_capturing: bool) -> str | None:
    if not _has_c_compiler():
        return "Triton needs a C compiler, and finds none; install gcc or clang, or set CC"
    try:
        build = Build(
            _probe, -1 if device.index is None else device.index, 4, (torch.bfloat16, None, torch.bfloat16), (_FACTOR,)
        )
        build.get_ready()
        if not is_capturing:  # reading a value back would end the capture of a CUDA graph
            # A new thread has none of the caller's modes, such as fake tensors or torch.func.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_choose_the_launcher, build, device).result()
    except torch.OutOfMemoryError:  # it may pass, and an obstacle is remembered
        raise
    except Exception as error:  # the compiler, ptxas and the driver each raise their own kinds
        cause = " ".join(str(error).split())[-300:]
        return f"Triton {triton.__version__} cannot build for this GPU: {type(error).__name__}: {cause}"
    return None


def obstacle(device: torch.device) -> str | None:
    if device.type == "cuda":
        if _probe.interpreted or not torch.cuda.is_available():  # with no GPU the tensor is fake
            return None
        return build_obstacle(device, torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    if device.type == "cpu" and _probe.interpreted:
        return None
    return (
        f"the input is on {device}; it needs a CUDA tensor, "
        "or a CPU tensor with TRITON_INTERPRET=1 set before Triton is imported"
    )

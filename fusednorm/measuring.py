"""Measures steps side by side: times with an interval for their ratio, and real allocations."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple, TypeVar

import torch
from torch.autograd import profiler

from fusednorm import compat
from fusednorm.progress import with_progress

T = TypeVar("T")
CONFIDENCE = 0.95
BUSY = 0.8  # a card that works for less of a step than this is waiting for the host


class Ratio(NamedTuple):
    """A median, and an interval that holds the true one at least 95 times in 100."""

    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return not self.low <= 1 <= self.high

    def __str__(self) -> str:
        interval = "too few rounds" if math.isinf(self.high) else f"{self.low:.2f} to {self.high:.2f}"
        return f"{self.value:.2f}× ({interval})" if self.is_clear else f"no clear difference ({interval})"


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """By the sign test, which assumes no distribution. Fewer than six rounds bound nothing."""
    ordered, count = sorted(ratios), len(ratios)
    tails = accumulate(math.comb(count, below) for below in range(count))
    rank = sum(2 * tail / 2**count <= 1 - CONFIDENCE for tail in tails)
    return Ratio(median(ordered), *((ordered[rank - 1], ordered[-rank]) if rank else (0.0, math.inf)))


def speedup(theirs: Sequence[float], ours: Sequence[float]) -> Ratio:
    """Times are paired by round, so that drift in the machine cancels."""
    return median_ratio([a / b for a, b in zip(theirs, ours, strict=True)])


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def seconds_of(step: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    start = now(device)
    for _ in range(calls):
        step()
    return (now(device) - start) / calls


def busy_seconds(step: Callable[[], object], device: torch.device) -> float | None:
    """Returns how long a GPU's kernels ran in one step, or None if the profiler cannot say."""
    if device.type != "cuda":
        return None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_of(step, device)
    on_the_card = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.device_time for event in on_the_card if not event.is_user_annotation) / 1e6 or None


def note_on_the_host(steps: Mapping[str, tuple[float, float | None]]) -> str | None:
    """Takes each contender's time for a step, and the card's busy time. Says so where the host was the limit."""
    waiting = [f"{name} ({busy / step:.0%})" for name, (step, busy) in steps.items() if busy and busy < BUSY * step]
    if not waiting:
        return None
    return (
        f"The host was the limit: the card was busy for only part of the step with {', '.join(waiting)}. "
        'A larger batch helps, and so does torch.compile(model, backend="fusednorm", mode="reduce-overhead").'
    )


def in_turns(
    samplers: Mapping[str, Callable[[], float]], rounds: int, failures: dict[str, str] | None = None, phase: str = ""
) -> dict[str, list[float]]:
    """A sample from each in every round, in a new order. Given `failures`, one that raises is noted and drops out."""
    samples, shuffler = {name: list[float]() for name in samplers}, random.Random(0)
    for _ in with_progress(range(rounds), phase, is_shown=bool(phase)):
        for name in shuffler.sample(list(samples), len(samples)):
            try:
                samples[name].append(samplers[name]())
            except Exception as error:
                if failures is None:
                    raise
                failures[name] = describe(error)
                del samples[name]
    return samples


class Memory(NamedTuple):
    """Bytes above what was allocated before the step."""

    held: int  # after forward
    peak: int


def memory_of(forward: Callable[[], T], backward: Callable[[T], object], device: torch.device) -> Memory:
    """As the device's allocator counts them. The step should free nothing that is older than itself."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before, result = torch.accelerator.memory_allocated(device), forward()
        held = torch.accelerator.memory_allocated(device)
        backward(result)
        return Memory(held - before, torch.accelerator.max_memory_allocated(device) - before)
    with compat.allocation_log() as changes:
        result = forward()
        with profiler.record_function(compat.ALLOCATION_MARK):
            pass
        backward(result)
        del result
    totals = list(accumulate((change or 0 for change in changes), initial=0))
    return Memory(totals[changes.index(None)], max(totals))


def describe(error: Exception) -> str:
    """Why a contender dropped out, in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

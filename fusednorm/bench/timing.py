"""Times steps in turns, so that drift in the machine falls on all of them alike."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

from fusednorm.measuring import Ratio, in_turns, median_ratio, seconds_of, speedup

Sampler = Callable[[], float]  # microseconds for one call
Times = dict[str, Any]  # of one contender
SPEEDUP = "speed-up (95% interval)".ljust(34)
SAMPLE_SECONDS = 0.01
CALLS_IN_A_GRAPH = 8


def eager_sampler(step: Callable[[], object], device: torch.device) -> Sampler:
    calls = max(1, min(200, int(SAMPLE_SECONDS / min(seconds_of(step, device) for _ in range(2)))))
    return lambda: 1e6 * seconds_of(step, device, calls)


def graph_sampler(step: Callable[[], object]) -> Sampler:
    """Device time alone, from replays of a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        for _ in range(CALLS_IN_A_GRAPH):
            step()
    graph.replay()

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / CALLS_IN_A_GRAPH

    return sample


def interleave(samplers: dict[str, Sampler], rounds: int) -> tuple[dict[str, Times], dict[str, str]]:
    """The samples of each sampler, in a new order each round; and why any dropped out."""
    samples = in_turns(samplers, rounds, failures := dict[str, str]())
    return {name: _summarized(times) for name, times in samples.items()}, failures


def _summarized(samples: list[float]) -> Times:
    low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
    return {"q1_us": low, "median_us": median, "q3_us": high, "samples_us": samples}


def speedup_of(theirs: Times, ours: Times) -> Ratio:
    return speedup(theirs["samples_us"], ours["samples_us"])


def mean_speedup(pairs: Sequence[tuple[Times, Times]]) -> Ratio:
    """The geometric mean over cases, taken in each round, so that it has an interval too."""
    ratios = [np.divide(theirs["samples_us"], ours["samples_us"]) for theirs, ours in pairs]
    return median_ratio([geometric_mean(in_a_round) for in_a_round in zip(*ratios, strict=True)])

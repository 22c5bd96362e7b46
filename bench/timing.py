"""Times steps in turns, so that drift in the machine falls on all of them alike."""

import time
from collections.abc import Callable

import numpy as np
import torch

Sampler = Callable[[], float]  # microseconds for one call
SAMPLE_SECONDS = 0.01
CALLS_IN_A_GRAPH = 8


def eager_sampler(step: Callable[[], object], device: torch.device) -> Sampler:
    def seconds(calls: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    calls = max(1, min(200, int(SAMPLE_SECONDS / min(seconds(1), seconds(1)))))
    return lambda: 1e6 * seconds(calls)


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


def interleave(samplers: dict[str, Sampler], rounds: int) -> tuple[dict[str, dict[str, float]], dict[str, str]]:
    """The median and quartiles of each sampler, in a new order each round; and why any dropped out."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    failures, shuffler = {}, np.random.default_rng(0)
    for _ in range(rounds):
        for name in shuffler.permutation(list(samples)).tolist():
            try:
                samples[name].append(samplers[name]())
            except Exception as error:
                failures[name] = describe(error)
                del samples[name]
    keys = ("q1_us", "median_us", "q3_us")
    return {
        n: dict(zip(keys, np.percentile(t, [25, 50, 75]).tolist(), strict=True)) for n, t in samples.items()
    }, failures


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

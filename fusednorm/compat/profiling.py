"""torch's profiler: naming a call in it, and counting allocations with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler

from fusednorm.compat.names import find, private

ALLOCATION_MARK = "fusednorm::mark"

profiler_range = private("torch._C._profiler._RecordFunctionFast", profiler.record_function)


@contextmanager
def allocation_log() -> Iterator[list[int | None]]:
    """Afterwards it holds the bytes of each CPU allocation, negative for a release, and None at each mark."""
    changes: list[int | None] = []
    # Kineto is the second choice, since it writes to stderr whenever it starts.
    legacy = [find(f"torch.autograd._{verb}_profiler_legacy") for verb in ("enable", "disable")]
    if not all(legacy):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            yield changes
        found: Any = profile.profiler
        for event in sorted(found.kineto_results.events(), key=lambda event: event.start_ns()):
            if event.name() in ("[memory]", ALLOCATION_MARK):
                changes.append(event.nbytes() if event.name() == "[memory]" else None)
        return
    (start, stop), options = legacy, torch._C._profiler
    start(
        options.ProfilerConfig(
            options.ProfilerState.CPU, False, True, False, False, False, options._ExperimentalConfig()
        )
    )
    try:
        yield changes
    finally:
        events = [event for thread in stop() for event in thread]
    for event in sorted(events, key=events[0].cpu_elapsed_us):
        if event.kind() == "memory_alloc":
            changes.append(event.cpu_memory_usage())
        elif event.kind() == "push" and event.name() == ALLOCATION_MARK:
            changes.append(None)

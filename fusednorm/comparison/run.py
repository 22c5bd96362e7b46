"""Sets up the contenders of `compare`, and measures them side by side."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import torch
from torch import nn

from fusednorm import compat, measuring
from fusednorm.comparison import result
from fusednorm.comparison.errors import measure_errors, norms_of
from fusednorm.comparison.result import CHECKPOINTING, CONVERT, FUSED, GRAPHED, TORCH, TRACED, Comparison, Row
from fusednorm.comparison.share import share_of_norms
from fusednorm.comparison.trial import Arguments, Trial, copy_of, forked_randomness
from fusednorm.conversion.swapping import convert, revert
from fusednorm.ops.dispatch import use_backend
from fusednorm.progress import with_progress

SECONDS_OF_TIMING, FEWEST_ROUNDS, MOST_ROUNDS = 20.0, 9, 100
SMALL_WEIGHTS = 2**25  # bytes, up to which the float64 check is made unasked
# Those of transformers, diffusers and timm.
_CHECKPOINTING_SWITCHES = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
    "set_grad_checkpointing",
)
_compilations = count()


def _compiled(model: nn.Module, backend: str, mode: str | None = None) -> Callable[..., Any]:
    """Through code of its own, so that the user's compilations keep their shapes and their limit on recompiling."""

    def step(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    step.__code__ = step.__code__.replace(co_name=f"compared_{next(_compilations)}")
    return torch.compile(step, backend=backend, mode=mode)


@contextmanager
def _as_a_new_step() -> Iterator[None]:
    torch.compiler.cudagraph_mark_step_begin()
    yield


def _record_graphs(trial: Trial) -> measuring.Memory:
    """Returns the memory of the first step. Later ones allocate nothing, since CUDA graphs keep a pool of their own."""
    if torch.cuda.mem_get_info(trial.device)[0] < torch.cuda.memory_reserved(trial.device):
        raise MemoryError("its pool of memory would not fit beside the other contenders")
    memory = trial.memory()
    trial.seconds()
    return memory


def _checkpointed(model: nn.Module) -> nn.Module | None:
    switch = next((getattr(model, name) for name in _CHECKPOINTING_SWITCHES if hasattr(model, name)), None)
    if switch is None:
        return None
    try:
        switch()
    except (AssertionError, ValueError):  # which is how those libraries say that a model does not offer it
        return None
    return model


def _trials(model: nn.Module, arguments: Arguments, device: torch.device, with_compile: bool) -> dict[str, Trial]:
    """They all share one copy of the weights."""
    plain, trains = revert(copy_of(model)), torch.is_grad_enabled()

    def twin() -> nn.Module:
        return copy_of(plain, shared=[*plain.parameters(), *plain.buffers()])

    def trial(model: nn.Module, backend: str | None = None) -> Trial:
        return Trial(model, arguments, device, _compiled(model, backend) if backend else model)

    trials = {TORCH: Trial(plain, arguments, device, plain, partial(use_backend, "torch"))}
    trials[TORCH].seconds()  # gives lazy modules their shapes, and raises whatever the model itself raises
    converted, recomputing = convert(twin()), convert(twin(), recompute=True)
    trials[CONVERT] = trial(converted)
    if trains:
        trials[result.RECOMPUTE] = trial(recomputing)
    trials[FUSED] = trial(converted, "fusednorm")
    if trains:
        trials[result.FUSED_RECOMPUTE] = trial(recomputing, "fusednorm")
    trials[TRACED] = trial(plain, "eager")
    if trains and plain.training and (checkpointed := _checkpointed(twin())) is not None:
        trials[CHECKPOINTING] = trial(checkpointed)
    if device.type == "cuda":
        replayed = _compiled(converted, "fusednorm", "reduce-overhead")
        trials[GRAPHED] = Trial(converted, arguments, device, replayed, _as_a_new_step)
    if with_compile:
        trials[result.COMPILED] = trial(plain, "inductor")
        trials[result.COMPILED_CONVERT] = trial(converted, "inductor")
    return trials


def _measure(trials: dict[str, Trial], with_float64: bool | None) -> Comparison:
    rows, plain = {name: Row() for name in trials}, trials[TORCH]
    memories = {}
    for name in with_progress(rows, "compare: first steps"):
        try:
            if name == GRAPHED:
                memories[name] = _record_graphs(trials[name])
            trials[name].seconds()
        except Exception as error:
            if name == TORCH:
                raise
            rows[name].failure = measuring.describe(error)
            del trials[name]
    rounds = int(SECONDS_OF_TIMING / sum(trial.seconds() for trial in trials.values()))
    samplers, rounds = (
        {name: trial.seconds for name, trial in trials.items()},
        min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS),
    )
    times = measuring.in_turns(samplers, rounds, phase="compare: timing")
    weights = sum(tensor.nbytes for tensor in (*plain.model.parameters(), *plain.model.buffers()))
    for name in with_progress(times, "compare: memory"):
        rows[name].seconds = times[name]
        rows[name].peak_bytes = weights + (memories.get(name) or trials[name].memory()).peak
        rows[name].busy_seconds = measuring.busy_seconds(trials[name].seconds, plain.device)
    holders = (
        trials[result.RECOMPUTE].holders() if result.RECOMPUTE in trials and compat.RECOMPUTING.is_available() else None
    )
    norms = norms_of(plain.model)
    share = median(share_of_norms(plain, norms) for _ in range(3))
    in_float64 = weights <= SMALL_WEIGHTS if with_float64 is None else with_float64
    are_exact, notes = measure_errors(trials, rows, in_float64)
    if not plain.model.training:
        notes.append("The model is in eval mode. To measure its training, call model.train() first.")
    return Comparison(rows, share, are_exact, notes, holders)


def compare(
    model: nn.Module, /, *inputs: Any, with_float64: bool | None = None, with_compile: bool = False, **keywords: Any
) -> Comparison:
    """Measure what fusednorm would do for `model(*inputs, **keywords)`, on one copy of the model's weights.

    It compares torch with `convert`, with recomputing, with the fusing compiler, on a GPU with CUDA graphs, and with
    activation checkpointing if the model offers that. For each it gives the error of outputs and gradients, the time
    of a step and its peak memory. Printed, the result is a table that ends in a recommendation.

    A step is forward and backward: from the loss if an output is a scalar, else from random gradients. It runs in
    the model's mode, and under the caller's `torch.autocast`. Under `torch.no_grad` it is forward alone.

    `with_float64` says whether errors are taken against float64, which needs more memory. By default they are, for up
    to 32 MiB of weights. Otherwise they are against float32 if the model runs in a half type, or else against torch's
    own results. `with_compile` adds rows for plain `torch.compile`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        >>> table = fusednorm.compare(model, torch.randn(4, 3, 16, 16))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare: model must be an nn.Module, not {type(model).__name__}")
    model, arguments = compat.uncompiled(model), (inputs, keywords)
    devices = {tensor.device for tensor in (*model.parameters(), *compat.tensors_in(arguments))}
    if len(others := devices - {torch.device("cpu")}) > 1 or torch.device("meta") in devices:
        raise ValueError(
            f"compare: needs values on one device, but found tensors on {', '.join(sorted(map(str, devices)))}"
        )
    device = others.pop() if others else torch.device("cpu")
    # Traced, NumPy's random numbers would come from torch's generator instead.
    with warnings.catch_warnings(), forked_randomness(device), compat.numpy_left_untraced():
        warnings.filterwarnings("ignore", "fusednorm.*(converted nothing|found no norm|revert kept)")
        with compat.temporary_cuda_graphs() if device.type == "cuda" else nullcontext():
            return _measure(_trials(model, arguments, device, with_compile), with_float64)

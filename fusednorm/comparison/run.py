"""Sets up the contenders of `compare`, and measures them side by side."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import torch
from torch import nn

from fusednorm import compat, measuring
from fusednorm.comparison.result import CONVERT, FUSED, RECOMPUTING, TORCH, Comparison, Row
from fusednorm.comparison.share import seconds_in_norms
from fusednorm.comparison.trial import Arguments, Results, Trial, copied, copy_of, relative_error
from fusednorm.conversion.choosing import verdicts
from fusednorm.conversion.swapping import convert, revert
from fusednorm.ops.dispatch import use_backend
from fusednorm.recompute.dropping import recompute_norms

SECONDS_OF_TIMING, FEWEST_ROUNDS, MOST_ROUNDS = 20.0, 9, 100
_compilations = count()


def _compiled(model: nn.Module) -> Callable[..., Any]:
    """Through code of its own, so that the user's compilations keep their shapes and their limit on recompiling."""

    def step(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    step.__code__ = step.__code__.replace(co_name=f"compared_{next(_compilations)}")
    return torch.compile(step, backend="fusednorm")


def _trials(model: nn.Module, arguments: Arguments, device: torch.device) -> dict[str, Trial]:
    plain = revert(copy_of(model))
    trials = {TORCH: Trial(plain, arguments, device, plain, partial(use_backend, "torch"))}
    trials[TORCH].seconds()  # gives lazy modules their shapes, and raises whatever the model itself raises
    converted = convert(copy_of(plain, shared=list(plain.parameters())))
    trials[CONVERT] = Trial(converted, arguments, device, converted)
    trials[FUSED] = Trial(converted, arguments, device, _compiled(converted))
    if torch.is_grad_enabled():
        trials[RECOMPUTING] = Trial(converted, arguments, device, trials[FUSED].call, recompute_norms)
    return trials


def _norms(model: nn.Module) -> set[nn.Module]:
    return {verdict.module for verdict in verdicts("compare", model) if verdict.finding.formula is not None}


def _random_state(device: torch.device) -> list[list[int]]:
    states = [
        torch.get_rng_state(),
        *([] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]),
    ]
    return [state.tolist() for state in states]


def _forked_randomness(device: torch.device) -> Any:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _draws_random_numbers(trial: Trial) -> bool:
    before = _random_state(trial.device)
    trial.seconds()
    return _random_state(trial.device) != before


@contextmanager
def _without_dropout(*models: nn.Module) -> Iterator[None]:
    """Everything but the norms is in eval."""
    others = [module for model in models for module in set(model.modules()) - _norms(model) if module.training]
    others = [module for module in others if not isinstance(module, (*compat.TORCH_NORMS, nn.RNNBase))]
    for module in others:
        module.training = False
    try:
        yield
    finally:
        for module in others:
            module.training = True


def _errors(trials: dict[str, Trial], rows: dict[str, Row], in_float64: bool) -> None:
    plain = trials[TORCH]
    buffers = {name: buffer.clone() for name, buffer in plain.model.named_buffers()}

    def from_the_same_state(trial: Trial) -> Results:
        for name, buffer in trial.model.named_buffers():
            buffer.detach().copy_(buffers[name])
        with _forked_randomness(trial.device):
            return trial.results()

    if in_float64:
        wide = copy_of(plain.model).double()
        with torch.autocast(plain.device.type, enabled=False):
            exact = Trial(
                wide, copied(plain.arguments, torch.float64), plain.device, wide, plain.around_forward
            ).results()
    else:
        exact = from_the_same_state(plain)
    for name, trial in trials.items():
        rows[name].output_error, rows[name].gradient_error = map(relative_error, from_the_same_state(trial), exact)


def _measure_errors(trials: dict[str, Trial], rows: dict[str, Row]) -> tuple[bool, str]:
    """Whether they are against float64, and a note that says how they were taken."""
    models = {trial.model for trial in trials.values()} if _draws_random_numbers(trials[TORCH]) else set()
    try:
        with _without_dropout(*models):
            if not (models and _draws_random_numbers(trials[TORCH])):
                _errors(trials, rows, in_float64=True)
                return True, "Errors are relative to float64" + (", with dropout off." if models else ".")
        obstacle = "the model draws random numbers, which float64 would change"
    except (RuntimeError, TypeError) as error:
        obstacle = f"float64 fails ({measuring.describe(error)})"
    _errors(trials, rows, in_float64=False)
    return False, f"Errors are distances from torch's own results, since {obstacle}."


def _measure(trials: dict[str, Trial]) -> Comparison:
    rows = {name: Row() for name in trials}
    for name, row in rows.items():
        try:
            trials[name].seconds()
        except Exception as error:
            if name == TORCH:
                raise
            row.failure = measuring.describe(error)
            del trials[name]
    rounds = int(SECONDS_OF_TIMING / sum(trial.seconds() for trial in trials.values()))
    samplers = {name: trial.seconds for name, trial in trials.items()}
    for name, seconds in measuring.in_turns(samplers, min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)).items():
        rows[name].seconds, rows[name].peak_bytes = seconds, trials[name].memory().peak
    norms = _norms(trials[TORCH].model)
    share = median(seconds_in_norms(trials[TORCH], norms) for _ in range(3)) / median(rows[TORCH].seconds)
    are_exact, note = _measure_errors(trials, rows)
    return Comparison(rows, min(share, 1.0), are_exact, [note])


def compare(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Comparison:
    """Measure what fusednorm would do for `model(*inputs, **keywords)`, on a copy of the model.

    It compares torch, `convert`, the fusing back end, and that with `recompute_norms`. For each it gives the error
    of outputs and gradients, ‖result - float64's‖ / ‖float64's‖, the time of a step and its peak memory.
    Printed, the result is a table that ends in a recommendation.

    A step is forward and backward: from the loss if an output is a scalar, else from random gradients. It runs in
    the model's mode, and under the caller's `torch.autocast`. Under `torch.no_grad` it is forward alone.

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
    with warnings.catch_warnings(), _forked_randomness(device):
        warnings.filterwarnings("ignore", "(the )?fusednorm.*(converted nothing|found no norm|revert kept)")
        return _measure(_trials(model, arguments, device))

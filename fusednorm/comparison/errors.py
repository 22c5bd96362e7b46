"""How far each contender's outputs and gradients are from float64's, or from torch's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from fusednorm import compat, measuring
from fusednorm.comparison.result import COMPILED, COMPILED_CONVERT, TORCH, Row
from fusednorm.comparison.trial import Results, Trial, copied, forked_randomness, relative_error
from fusednorm.conversion.choosing import verdicts
from fusednorm.progress import with_progress

REPEATS_WITHIN = 1e-6  # a GPU may add in any order


def norms_of(model: nn.Module) -> set[nn.Module]:
    return {verdict.module for verdict in verdicts("compare", model) if verdict.finding.formula is not None}


@contextmanager
def _without_dropout(models: set[nn.Module]) -> Iterator[None]:
    """Everything but the norms is in eval."""
    others = [module for model in models for module in set(compat.members_of(model)) - norms_of(model)]
    others = [
        module for module in others if module.training and not isinstance(module, (*compat.TORCH_NORMS, nn.RNNBase))
    ]
    for module in others:
        module.training = False
    try:
        yield
    finally:
        for module in others:
            module.training = True


def _undone(trial: Trial) -> Results:
    """The buffers and the random state are then as before, so that every contender starts from the same ones."""
    buffers = {name: buffer.clone() for name, buffer in trial.model.named_buffers()}
    with forked_randomness(trial.device):
        results = trial.results()
    for name, buffer in trial.model.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape and not buffers[name].equal(buffer):
            buffer.detach().copy_(buffers[name])
    return results


def _draws_from_torch(trial: Trial) -> bool:
    def state() -> list[list[int]]:
        on_device = (
            [] if trial.device.type == "cpu" else [torch.get_device_module(trial.device).get_rng_state(trial.device)]
        )
        return [values.tolist() for values in (torch.get_rng_state(), *on_device)]

    before = state()
    trial.seconds()
    return state() != before


def _in_float64(plain: Trial) -> Results:
    """It widens the weights that all contenders share, so it must come last."""
    with torch.autocast(plain.device.type, enabled=False):
        return _undone(replace(plain, model=plain.model.double(), arguments=copied(plain.arguments, torch.float64)))


def measure_errors(trials: dict[str, Trial], rows: dict[str, Row], in_float64: bool) -> tuple[bool, str]:
    """Returns whether they are against float64, and a note that says how they were taken."""
    plain = trials[TORCH]
    models = {trial.model for trial in trials.values()} if _draws_from_torch(plain) else set()
    with _without_dropout(models):
        still_draws = bool(models) and _draws_from_torch(plain)
        names = [name for name in trials if not (still_draws and name in (COMPILED, COMPILED_CONVERT))]
        results = {name: _undone(trials[name]) for name in with_progress(names, "compare: errors")}
        yardstick = _undone(plain)
        if not (relative_error(yardstick.outputs, results[TORCH].outputs) or 0) <= REPEATS_WITHIN:
            return False, "There are no errors to show, since torch's own results differ from one step to the next."
        obstacle = "the model draws random numbers, which float64 would change" if still_draws else None
        obstacle = obstacle if in_float64 else "with_float64=True was not given"
        try:
            yardstick = yardstick if obstacle else _in_float64(plain)
        except (RuntimeError, TypeError) as error:
            obstacle = f"float64 fails ({measuring.describe(error)})"
    for name, own in results.items():
        rows[name].output_error, rows[name].gradient_error = map(relative_error, own, yardstick)
    how = f"distances from torch's own results, since {obstacle}" if obstacle else "relative to float64"
    return obstacle is None, f"Errors are {how}" + (", with dropout off." if models and not still_draws else ".")

"""How far each contender's outputs and gradients are from those in a wider dtype, or from torch's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from fusednorm import compat, measuring
from fusednorm.comparison.result import COMPILED, COMPILED_CONVERT, GRAPHED, TORCH, Row
from fusednorm.comparison.trial import Results, Trial, copied, forked_randomness, relative_error
from fusednorm.conversion.choosing import verdicts
from fusednorm.progress import with_progress

REPEATS_WITHIN = 1e-6  # a GPU may add in any order
MOSTLY_ROUNDING = 0.1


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


def _widened(plain: Trial, dtype: torch.dtype) -> Results:
    """It changes the weights that all contenders share, so it must come last."""
    exact = torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False)
    with torch.autocast(plain.device.type, enabled=False), exact:
        model = plain.model.double() if dtype is torch.float64 else plain.model.float()
        return _undone(replace(plain, model=model, arguments=copied(plain.arguments, dtype)))


def _runs_in_half(plain: Trial) -> bool:
    tensors = *plain.model.parameters(), *compat.tensors_in(plain.arguments)
    has_halves = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)
    return has_halves or torch.is_autocast_enabled(plain.device.type)


def _reference(plain: Trial, in_float64: bool) -> tuple[Results | None, str]:
    """Returns wider results and their dtype's name; or why there are none."""
    obstacle = "with_float64=True was not given"
    for name in ["float64"] * in_float64 + ["float32"] * _runs_in_half(plain):
        try:
            return _widened(plain, getattr(torch, name)), name
        except (RuntimeError, TypeError) as error:
            obstacle = f"{name} fails ({measuring.describe(error)})"
            plain.model.zero_grad()
    return None, obstacle


def measure_errors(trials: dict[str, Trial], rows: dict[str, Row], in_float64: bool) -> tuple[bool, list[str]]:
    """Returns whether they are against a wider dtype, and notes that say how they were taken."""
    plain = trials[TORCH]
    models = {trial.model for trial in trials.values()} if _draws_from_torch(plain) else set()
    with _without_dropout(models):
        still_draws = bool(models) and _draws_from_torch(plain)
        names = [name for name in trials if not (still_draws and name in (COMPILED, COMPILED_CONVERT, GRAPHED))]
        results = {name: _undone(trials[name]) for name in with_progress(names, "compare: errors")}
        torchs = _undone(plain)
        if not (relative_error(torchs.outputs, results[TORCH].outputs) or 0) <= REPEATS_WITHIN:
            return False, ["There are no errors to show, since torch's own results differ from one step to the next."]
        if still_draws:
            wider, said = None, "the model draws random numbers, which a wider dtype would change"
        else:
            wider, said = _reference(plain, in_float64)
    for name, own in results.items():
        rows[name].output_error, rows[name].gradient_error = map(relative_error, own, wider or torchs)
    how = f"distances from torch's own results, since {said}" if wider is None else f"relative to {said}"
    notes = [f"Errors are {how}" + (", with dropout off." if models and not still_draws else ".")]
    if (rows[TORCH].gradient_error or 0) > MOSTLY_ROUNDING:
        notes.append("torch's own gradients are largely rounding here, so hold each row's error against torch's.")
    return wider is not None, notes

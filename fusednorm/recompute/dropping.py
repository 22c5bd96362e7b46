"""Switches recomputing on. Each norm then drops what it can of all that was saved on the way to it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusednorm import compat
from fusednorm.ops.rebuilding import Rebuilder, recording
from fusednorm.recompute.contexts import context_on
from fusednorm.recompute.norms import NormRecord
from fusednorm.recompute.tally import Tally, this_steps_tally
from fusednorm.recompute.values import Unreleased, this_thread
from fusednorm.recompute.verifying import compare_at_the_end
from fusednorm.recompute.walk import Walk, new_nodes

# A tensor under this share of the next norm's result is kept.
SMALLEST_SHARE = 1 / 64
# A module's mark is True; or this, if only what follows from a norm's result may be dropped. Pickles hold it.
NORMS_ONLY = "norms only"


def _before_backward(unreleased: Unreleased, tally: Tally) -> None:
    """What the model's own code still held at its last norm can only go now."""
    unreleased.release_the_unreachable(is_late=True)
    tally.close()


def _after_norm(
    needs_a_norm: bool,
    is_private: bool,
    node: Any,
    rebuilder: Rebuilder,
    inputs: Sequence[Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
) -> None:
    if not compat.RECOMPUTING.is_available():
        return
    unreleased, tally = this_thread.unreleased, this_steps_tally()
    node.before_backward = partial(_before_backward, unreleased, tally)
    if compat.saved_tensors_hooks(False) is not None:  # a checkpoint, or the like, means to free the memory itself
        tally.saw_checkpoints = True
        return
    node.record = None if rebuilder.run is None else NormRecord(rebuilder, weight, bias, y)
    context = context_on(rebuilder.backend, y.device)
    compare_at_the_end(context.backward)
    walk = Walk(context, max(1, int(y.nbytes * SMALLEST_SHARE)), needs_a_norm, is_private)
    walk.visit(new_nodes(inputs))
    tally.dropped += walk.dropped
    tally.saw_checkpoints |= walk.saw_checkpoints
    unreleased.release_the_unreachable()


def _warn_if_watched() -> None:
    if not (compat.dispatch_modes() and torch.is_grad_enabled()):
        return
    if compat.saved_tensors_hooks(False) is None and not torch.compiler.is_compiling():
        message = "recompute=True does nothing under a dispatch mode, such as a memory tracker or a FLOP counter"
        warnings.warn(f"{message}; measure with fusednorm.compare or the profiler", stacklevel=1)


class Recomputing:
    """In this block, norms are recomputed. The mark is the one that `convert` put on their module.

    If the block `is_private`, nothing can write to the tensors behind its norms unseen, so they take no checksums.
    """

    def __init__(self, mark: bool | str, is_private: bool = False) -> None:
        self.observer = partial(_after_norm, mark == NORMS_ONLY, is_private)

    def __enter__(self) -> None:
        _warn_if_watched()
        self.before, recording.observer = recording.observer, self.observer

    def __exit__(self, *error: object) -> None:
        recording.observer = self.before


def after_forward(model: nn.Module, arguments: Any, output: Any) -> None:
    """Models that release 0.2 pickled have this hook, and could not load without it. `revert` removes it."""


@compat.constant_under_compile
def _warn_of_compiled_code() -> bool:
    warnings.warn("recompute_norms does nothing inside compiled code; put it around the compiled call", stacklevel=2)
    return True


@contextmanager
def recompute_norms() -> Iterator[None]:
    """Within the block, all of fusednorm's norms behave as after `convert(model, recompute=True)`.

    It does nothing where a hook on saved tensors is active, as in a checkpoint, or under `torch.func`.

    Example:
        >>> model = fusednorm.convert(torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 2)))
        >>> with fusednorm.recompute_norms():
        ...     loss = model(torch.randn(4, 8)).sum()
        >>> loss.backward()
    """
    if torch.compiler.is_dynamo_compiling():
        _warn_of_compiled_code()
        yield
        return
    with Recomputing(True):
        yield
    this_thread.unreleased.release_the_unreachable()

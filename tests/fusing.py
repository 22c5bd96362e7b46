"""Runs a function eagerly and with the fusing back end, and compares all that a caller can see."""

import contextlib
import copy
import logging
import re
from collections import Counter

import torch

import fusednorm
from helpers import as_tuple, assert_near, randn


@contextlib.contextmanager
def logged():
    """What the back end says that it fused and left, counted."""
    said, logger, handler = {"fused": Counter(), "left": Counter()}, logging.getLogger("fusednorm"), logging.Handler()

    def note(record):
        if found := re.fullmatch(r"(fused|left) (\d+) × (.*)", record.getMessage()):
            said[found[1]][found[3]] += int(found[2])

    handler.emit, level = note, logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield said
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def fused(function, **options):
    return torch.compile(function, backend="fusednorm", **options)


def observed(function, inputs, module=None, around=contextlib.nullcontext):
    """Outputs, the arguments afterwards, gradients and buffers."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    arguments = [leaf * 1 for leaf in leaves]
    torch.manual_seed(0)
    with around():
        outputs = as_tuple(function(*arguments))
    loss = sum((y * randn(*y.shape, seed=9 + index)).sum() for index, y in enumerate(outputs))
    leaves += module.parameters() if module else []
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [*outputs, *arguments, *gradients, *(module.buffers() if module else [])]


def assert_same(got, want, tolerance):
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
        assert_near(ours, theirs, tolerance, f"result {index}") if theirs.abs().max() > 1e-7 else None
        assert theirs.abs().max() > 1e-7 or ours.abs().max() < 1e-5


def assert_fuses_alike(plain, *inputs, tolerance=1e-9, around=contextlib.nullcontext, **options):
    """Converted first or not. Returns what was logged."""
    logs = []
    for prepare in fusednorm.convert, lambda model: model:
        torch.compiler.reset()
        model, twin = prepare(copy.deepcopy(plain)), copy.deepcopy(plain)
        with logged() as said:
            got = observed(fused(model, fullgraph=True, **options), inputs, model, around)
        assert_same(got, observed(twin, inputs, twin, around), tolerance)
        assert list(model.state_dict()) == list(twin.state_dict())
        logs.append(said)
    assert logs[0] == logs[1]
    return logs[0]

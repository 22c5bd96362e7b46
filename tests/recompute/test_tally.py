"""A step that could drop nothing says so once, with the cause."""

import warnings

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusednorm
from fusednorm.recompute import tally
from helpers import randn


def said(count, checkpointed, ends_in_a_norm=True, **options):
    tally._warn_once.cache_clear()
    tally.this_steps_tally().is_closed = True
    blocks = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(count)]
    *blocks, last = fusednorm.convert(nn.ModuleList([*blocks, nn.LayerNorm(8)]), recompute=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            y = randn(64, 8).requires_grad_()
            for index, block in enumerate(blocks):
                y = checkpoint(block, y, **options) if index < checkpointed else block(y)
            (last(y) if ends_in_a_norm else y).sum().backward()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("is_reentrant", "ends_in_a_norm"), [(False, False), (False, True), (True, True)])
def test_checkpointing_is_named(cpu, is_reentrant, ends_in_a_norm):
    (message,) = said(2, 2, ends_in_a_norm, use_reentrant=is_reentrant)
    assert "saved no memory" in message and "activation checkpointing" in message


def test_so_is_a_model_with_nothing_to_rebuild(cpu):
    (message,) = said(0, 0)
    assert "a single norm" in message


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("checkpointed", [0, 1])
def test_a_step_that_drops_anything_is_silent(cpu, checkpointed, is_reentrant):
    assert not said(2, checkpointed, use_reentrant=is_reentrant)

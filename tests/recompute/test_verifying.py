"""When a GPU's checksums are compared. Here a CPU keeps its own in parts as a GPU does, so no GPU is needed."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fusednorm
from fusednorm import compat
from fusednorm.recompute import contexts, dropping, values, verifying
from helpers import randn


@pytest.fixture
def compare(cpu, monkeypatch):
    def context_on(*arguments):
        return contexts.context_on(*arguments)._replace(backward=compat.running_backward())

    monkeypatch.setattr(values, "checksum_from", lambda parts: parts)
    monkeypatch.setattr(dropping, "context_on", context_on)
    monkeypatch.setattr(verifying, "_compare", watched := mock.Mock(wraps=verifying._compare))
    return watched


def block():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.BatchNorm1d(8)
    return fusednorm.convert(nn.Sequential(*layers), recompute=True)


def loss_of(blocks, is_reentrant):
    y = randn(512, 8).requires_grad_()
    for each in blocks:
        y = checkpoint(each, y, use_reentrant=True) if is_reentrant else each(y)
    return y.square().sum()


def test_parts_that_are_cut_otherwise_agree_and_need_none_of_torchs_threads():
    got, expected = torch.tensor([2**32 - 1, 2**40, 6]), torch.tensor([2, 3])
    context = contexts.context_on("cpu", got.device)
    with profile() as profiled:
        verifying.verify(got, got, expected, context)
    assert "aten::sum" not in [event.name for event in profiled.events()]
    with pytest.raises(RuntimeError, match="differs from the one that forward used"):
        verifying.verify(got, got, expected + 1, context)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_each_outermost_backward_compares_once(compare, is_reentrant):
    blocks = [block() for _ in range(3)]
    for _ in range(3):
        loss_of(blocks, is_reentrant).backward()
    rebuilt = 3 if is_reentrant else 5  # what follows a checkpoint's last norm is kept
    assert [len(call.args[0]) for call in compare.call_args_list] == [rebuilt] * 3 and not verifying._pending


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_difference_raises_in_its_own_backward_and_in_no_later_one(compare, is_reentrant):
    blocks = [block()]
    loss_of(blocks, is_reentrant).backward()
    write = blocks[0][2].register_forward_hook(lambda _, given, y: (y.data.mul_(2), None)[1])
    with write, pytest.raises(RuntimeError, match="differs from the one that forward used"):
        loss_of(blocks, is_reentrant).backward()
    loss_of(blocks, is_reentrant).backward()


def test_a_backward_that_ends_in_an_error_leaves_nothing(compare):
    blocks = [block()]
    with blocks[0][0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss_of(blocks, False).backward()
    assert not verifying._pending and not compare.called


def test_a_context_selects_its_gpu_as_well_as_its_stream():
    stream = mock.MagicMock()
    with mock.patch("torch.accelerator.device_index") as select:
        with contexts.entered(contexts.Context("triton", torch.device("cuda", 1), stream=stream)):
            assert select.return_value.__enter__.called and stream.__enter__.called
        select.assert_called_once_with(1)

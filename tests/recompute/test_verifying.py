"""What the host does with the checksums that a GPU has sent. They are made by hand here, so no GPU is needed."""

from collections import deque
from unittest import mock

import pytest
import torch
from torch.profiler import profile

from fusednorm.recompute import verifying


@pytest.fixture
def send(monkeypatch):
    monkeypatch.setattr(verifying, "_copies", deque())

    def copy_to_the_host(got, expected, has_arrived=True):
        event = mock.Mock(query=lambda: has_arrived)
        verifying._copies.append(verifying._Copy(torch.tensor(got + expected), len(got), event))

    return copy_to_the_host


def test_parts_that_are_cut_otherwise_agree_and_need_none_of_torchs_threads(send):
    send([2**32 - 1, 2**40, 6], [2, 3])
    with profile() as profiled:
        verifying._read_copies(waits=False)
    assert not verifying._copies and "aten::sum" not in [event.name for event in profiled.events()]


def test_a_difference_raises_once_it_has_arrived(send):
    send([1, 2], [4], has_arrived=False)
    verifying._read_copies(waits=False)
    with pytest.raises(RuntimeError, match="in this or a recent backward pass"):
        verifying._read_copies(waits=True)

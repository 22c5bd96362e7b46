import json
import sys

import pytest

import ranks
from helpers import run_python

BACKENDS = [
    pytest.param("cpu", marks=pytest.mark.xdist_group("cpu ranks")),
    pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.xdist_group("triton ranks")]),
]


@pytest.fixture(scope="module", params=BACKENDS)
def outcomes(request, tmp_path_factory):
    """Starts two processes once for all checks: on NCCL with two GPUs, else on gloo, where they share any GPU."""
    if request.param == "triton":
        pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    done = run_python(ranks.__file__, request.param, folder, check=False, GLOO_SOCKET_IFNAME=loopback)
    return [json.loads(path.read_text()) for path in folder.glob("?.json")], done.stderr[-3000:]


@pytest.mark.parametrize("name", ranks.CHECKS)
def test_two_ranks_match_one_process(outcomes, name):
    by_rank, stderr = outcomes
    assert len(by_rank) == 2, stderr
    if by_rank[0].get(name, "").startswith("skipped"):
        pytest.skip(by_rank[0][name])
    for outcome in by_rank:
        assert outcome.get(name) == "passed", outcome.get(name, stderr)

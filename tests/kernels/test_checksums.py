"""The checksum, and the kernels that rebuild a norm's result with it."""

import pytest
import torch

from fusednorm.kernels import contracts
from fusednorm.kernels.contracts import (
    Activation,
    ChannelNorm,
    ChannelOperands,
    RebuildOperands,
    RowNorm,
    RowOperands,
    RowRebuildOperands,
)
from fusednorm.kernels.layout import order_of
from fusednorm.ops import channels, rebuilding, rows
from helpers import ACTIVATE, BF16, DTYPES, F16, F32, affine, channels_last, randn


def total(parts):
    return int(parts.sum()) % 2**32


def checksum(backend, x):
    return total(rebuilding.checksum(backend, x))


@pytest.mark.parametrize("count", [1, 37, 4096, 70001])
def test_it_is_the_sum_of_the_terms(backend, threads, count):
    threads(2)
    x, word = randn(count), 2**32 - 1
    terms = (x.cpu().view(torch.int32).long() + torch.arange(count) * contracts.CHECKSUM_STEP) & word
    terms = ((terms ^ terms >> 16) * contracts.CHECKSUM_MIXER) & word
    assert checksum(backend, x) == total(terms ^ terms >> 15)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_change_shows(backend, dtype):
    x = randn(1024, dtype=dtype).abs()
    last_bit = x.clone()
    last_bit.view(torch.int8)[-x.itemsize] ^= 1
    first = torch.arange(1024, device=x.device) == 0
    changed = [x, last_bit, -x, 2 * x, x.flip(0), x.roll(32), x.masked_fill(first, 0), x.masked_fill(first, torch.nan)]
    assert len({checksum(backend, each) for each in changed}) == len(changed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_sign_of_a_zero_and_the_bits_of_a_nan_do_not(backend, dtype):
    x = randn(3, dtype=dtype)
    x[0], x[1] = 0.0, torch.nan
    other = x.clone()
    other.view(torch.int8)[x.itemsize - 1] = -128
    other[1:2].view(torch.int8).fill_(-1)
    assert other[0].signbit() and other[1].isnan() and checksum(backend, x) == checksum(backend, other)


@pytest.mark.parametrize(("source", "target"), [(F32, BF16), (F32, F16), (BF16, F16), (F16, F32)], ids=str)
def test_a_cast_on_the_way_is_torchs(backend, source, target):
    x = randn(5000, dtype=source) * randn(5000, seed=1, scale=5, dtype=source).exp()
    y, parts = rebuilding.cast_with_checksum(backend, target, x)
    assert torch.equal(y, x.to(target)) and total(parts) == checksum(backend, y)


@pytest.mark.pairwise
@pytest.mark.parametrize(
    ("dtype", "arrange", "activation", "adds"),
    [
        (BF16, torch.clone, "relu", True),
        (BF16, channels_last, "leaky_relu", True),
        (F16, torch.clone, "leaky_relu", False),
        (F32, channels_last, "relu6", False),
        (torch.float64, torch.clone, None, True),
    ],
)
@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("stepwise", [False, True])
def test_a_rebuild_has_the_bits_of_forward(backend, dtype, arrange, activation, adds, groups, stepwise):
    x, residual = (arrange(randn(3, 8, 7, 7, seed=seed, offset=2, dtype=dtype)) for seed in (0, 1))
    (weight, bias), residual = affine(8), residual if adds else None
    norm = ChannelNorm("group_norm", 1e-5, groups=groups, order=order_of(x), backend=backend)
    norm = norm if stepwise else norm._replace(activation=activation)
    want, stats = channels.FORWARD.replays.run(
        (norm,), ChannelOperands(x, None if stepwise else residual, weight, bias)
    )
    if stepwise:
        want = ACTIVATE[activation](want + residual if adds else want)
    given = RebuildOperands(x, residual, weight, bias, stats)
    got, parts = channels.rebuilding(norm, Activation(activation, 0.01) if stepwise else None, given)(given)
    assert torch.equal(got, want) and total(parts) == checksum(backend, want)


@pytest.mark.parametrize(("first", "second"), [(BF16, BF16), (F16, F16), (F32, F32), (BF16, F32)], ids=str)
def test_a_product_on_the_way_is_torchs(backend, first, second):
    x, factor = randn(5000, dtype=first), randn(5000, seed=1, scale=4, dtype=second).exp()
    for operands in (x, x), (x, factor):
        want = torch.mul(*operands)
        y, parts = rebuilding.cast_with_checksum(backend, want.dtype, *operands)
        assert torch.equal(y, want) and total(parts) == checksum(backend, y)


@pytest.mark.pairwise
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("width", [6, 200, 2500, 20000])
@pytest.mark.parametrize(("dtype", "cast"), [(BF16, None), (F32, None), (F32, F16), (torch.float64, None)], ids=str)
@pytest.mark.parametrize("form", ["bare", "bias", "sum", "gate", "gelu_tanh", "strided", "by sample", "extreme"])
def test_rebuilt_rows_have_the_bits_of_forward(backend, op, width, dtype, cast, form):
    x, other = (randn(2, 3, width, seed=seed, offset=2, dtype=dtype) for seed in (0, 1))
    weight, bias = affine(2, 1, width) if form == "by sample" else affine(width)
    weight, bias = None if form in ("bare", "bias") else weight, None if form in ("bare", "extreme") else bias
    if form == "strided":
        x = torch.stack([x, other], 2)[:, :, 1]
    if form == "extreme":  # the squares leave the range, and the rows are measured at another scale
        x[0] *= 1e-5
        x[0, :, 0], x[1] = 1e21, x[1] * 1e-38
    norm = RowNorm(
        op=op,
        normalized_shape=(width,),
        eps=0.0 if form == "extreme" else 1e-5,
        out_dtype=dtype,
        activation={"gate": "silu", "gelu_tanh": form}.get(form),
        order=(0, 1, 2),
        parameter_shape=(2, 1, width) if form == "by sample" else (width,),
        backend=backend,
    )
    residual, gate = (other if form == name else None for name in ("sum", "gate"))
    want, summed, stats = rows.FORWARD.replays.run((norm,), RowOperands(x, residual, weight, bias, gate))
    given = RowRebuildOperands(x if summed is None else summed, weight, bias, gate, stats)
    got, parts = rows.rebuilding(norm, cast, given)(given)
    torch.testing.assert_close(got, want.to(cast or dtype), rtol=0, atol=0, equal_nan=True)
    assert total(parts) == checksum(backend, got)

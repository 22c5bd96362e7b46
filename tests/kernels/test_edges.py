import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import fusednorm
import helpers
from cases import CASES, PLAIN
from fusednorm import functional as fn
from helpers import BF16, DTYPES, F32, F64, as_tuple, assert_near, assert_parity, channels_last, on_kernels, randn


def reversed_order(x):
    dims = tuple(reversed(range(x.dim())))
    return x.permute(dims).contiguous().permute(dims)


def sliced(x):
    return x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), math.nan)[..., 1::2].copy_(x)


def misaligned(x):
    return x.new_full((x.numel() + 1,), math.nan)[1:].view(x.shape).copy_(x)


def expanded(x):
    return x[:1].expand_as(x)


ARRANGEMENTS = [torch.clone, reversed_order, sliced, misaligned]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arrange", [reversed_order, sliced, misaligned])
def test_any_strides_in_inputs_and_gradients(backend, name, arrange):
    case = CASES[name]
    inputs = case.inputs((6, 4, 9))
    grads = [randn(*y.shape, seed=9) for y in as_tuple(case.exact(*inputs))]
    assert_parity(case.fused, case.exact, *map(arrange, inputs), grads=grads)
    assert_parity(case.fused, case.exact, inputs[0], *map(arrange, inputs[1:]), grads=[arrange(g) for g in grads])


@pytest.mark.parametrize("name", ["var_mean", "add_layer_norm", "batch_norm_add_relu", "group_norm"])
def test_expanded_inputs_and_gradients(backend, name):
    case = CASES[name]
    inputs = case.inputs((6, 4, 9))
    grads = [expanded(randn(*y.shape, seed=9)) for y in as_tuple(case.exact(*inputs))]
    assert_parity(case.fused, case.exact, *map(expanded, inputs), grads=grads)


@pytest.mark.parametrize("name", ["var_mean", "std_mean", "batch_norm_add_relu", "group_norm"])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_dense_layouts_are_not_copied(backend, name, arrange):
    x, *rest = (arrange(t) if t.dim() == 4 else t for t in CASES[name].inputs((3, 4, 5, 6)))
    grads = [torch.ones_like(y) for y in as_tuple(CASES[name].fused(x, *rest))]
    with torch.profiler.profile(record_shapes=True) as profile, on_kernels():
        torch.autograd.grad(CASES[name].fused(x.requires_grad_(), *rest), x, grads)
    assert not [e for e in profile.events() if e.name == "aten::copy_" and e.input_shapes[0] == [3, 4, 5, 6]]


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "var_mean"])
def test_lazily_negated_and_zero_tensors(backend, name):
    case = CASES[name]
    x, *rest = case.inputs()
    y = as_tuple(case.fused(torch._neg_view(x), *rest))[-1]
    assert_near(y, as_tuple(case.exact(-x.double(), *rest))[-1])
    y = as_tuple(case.fused(x.requires_grad_(), *rest))[0]
    assert not torch.autograd.grad(y.sgn().sum(), x)[0].any()  # sgn's gradient has no memory behind it


@pytest.mark.parametrize("name", [name for name in CASES if name != "std_mean"])
def test_no_samples(backend, name):
    x, *rest = (t.requires_grad_() for t in CASES[name].inputs((0, 4, 5)))
    outputs = as_tuple(CASES[name].fused(x, *rest))
    sum(y.sum() for y in outputs).backward()
    assert all(y.shape[0] == 0 for y in outputs)
    assert all(t.grad.shape == t.shape and not t.grad.any() for t in (x, *rest))


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "group_norm"])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_non_finite_value_spoils_only_its_own_statistic(backend, name, value):
    x, *rest = CASES[name].inputs()
    x[0, 0, 0] = x[2, 3, 4] = value
    with on_kernels():
        assert_near(CASES[name].fused(x, *rest), CASES[name].exact(x.double(), *rest))


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "group_norm"])
@pytest.mark.parametrize("value", [0.3, -7.654e8, 3e38])
def test_a_constant_normalises_to_exactly_zero_with_finite_gradients(backend, small_triton_tiles, name, value):
    x, weight, bias = CASES[name].inputs((3, 2, 150))
    y = CASES[name].fused(x.fill_(value).requires_grad_(), weight.requires_grad_(), bias * 0)
    y.backward(randn(*y.shape))
    assert not y.any() and not weight.grad.any() and x.grad.isfinite().all()


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm"])
def test_more_rows_than_a_grids_second_axis_holds(backend, name):
    assert_parity(CASES[name].fused, CASES[name].exact, *CASES[name].inputs((66_000, 4)))


def memory_bytes():
    if helpers.DEVICE == "cuda":
        return torch.cuda.mem_get_info()[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_more_than_2_31_elements(backend, threads):
    if (backend, helpers.DEVICE) == ("triton", "cpu"):
        pytest.skip("too slow to interpret")
    if memory_bytes() < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    threads(2)
    rows, tail = 2**19 + 64, randn(64, 4096, dtype=BF16)
    x = tail.repeat(rows // 64, 1)
    x[-1] *= 2
    assert_near(fusednorm.var(x, 1)[-1], x[-1].double().var())
    assert_near(fusednorm.var(x), tail.double().var())
    assert_near(fn.layer_norm(x, (4096,))[-2:], helpers.exact_row_norm(x[-2:].double()))
    want = helpers.exact_channel_norm(tail.double())[-2]
    assert_near(fn.batch_norm(x, None, None, training=True)[-2], want)


@given(data=st.data())
def test_random_norms(backend, data):
    name = data.draw(st.sampled_from(sorted(CASES.keys() - {"add_layer_norm", "add_rms_norm"})))
    sizes = (
        st.integers(5, 9),
        st.sampled_from([6, 8, 18, 34] if helpers.DEVICE == "cuda" or backend == "cpu" else [6, 8]),
        st.lists(st.integers(1, 3), max_size=2),
        st.integers(5, 20),
    )
    samples, channels, middle, last = data.draw(st.tuples(*sizes))
    dtype = data.draw(st.sampled_from(DTYPES))
    offset = data.draw(st.sampled_from([0, 30, -1e3, 1e6] if dtype is F32 and "eval" not in name else [0, 3]))
    inputs = CASES[name].inputs((samples, channels, *middle, last), dtype, offset)
    arranged = [data.draw(st.sampled_from(ARRANGEMENTS))(x) for x in inputs]
    assert_parity(CASES[name].fused, CASES[name].exact, *arranged)


@given(data=st.data())
def test_random_reductions(backend, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=5))
    dims = data.draw(st.lists(st.integers(-len(shape), -1), min_size=1, unique=True))
    dtype, offset = data.draw(st.sampled_from([(F32, 5), (F32, 1e6), (BF16, 5), (F64, 5)]))
    x = torch.empty_permuted(shape, data.draw(st.permutations(range(len(shape)))), dtype=dtype, device=helpers.DEVICE)
    x = data.draw(st.sampled_from(ARRANGEMENTS))(x.copy_(randn(*shape, offset=offset)))
    options = (dims, data.draw(st.sampled_from([0, 0.5, -1])), data.draw(st.booleans()))
    assert_parity(
        lambda x: fusednorm.var_mean(x, options[0], correction=options[1], keepdim=options[2]),
        lambda x: helpers.exact_var_mean(x, *options),
        x,
    )


AUTOCAST_CALLS = {
    "layer_norm": lambda space, x, w: space.layer_norm(x, (4,), w),
    "rms_norm": lambda space, x, w: space.rms_norm(x, (4,), w.to(x.dtype)),
    "batch_norm": lambda space, x, w: space.batch_norm(x, None, None, w, training=True),
    "group_norm": lambda space, x, w: space.group_norm(x, 2, w),
    "var": lambda space, x, w: (torch if space is F else fusednorm).var(x, 0),
}


@pytest.mark.parametrize("name", AUTOCAST_CALLS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_autocast_gives_torchs_dtype_and_saves_no_upcast_copy(backend, name, dtype):
    x, weight = randn(3, 4, 4, dtype=dtype).requires_grad_(), randn(4)
    with torch.autocast(helpers.DEVICE, BF16), on_kernels():
        y, want = (AUTOCAST_CALLS[name](space, x, weight) for space in (fn, F))
    assert y.dtype == want.dtype
    assert y.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("name", AUTOCAST_CALLS)
def test_cuda_autocast_on_fake_tensors(name):
    pytest.importorskip("triton")
    was_enabled = torch.is_autocast_enabled("cuda")
    with FakeTensorMode(), helpers.CustomOpCalls() as recorder:
        x, weight = torch.empty(3, 4, 4, dtype=BF16, device="cuda"), torch.empty(4, device="cuda")
        torch.set_autocast_enabled("cuda", True)  # the context manager refuses without a GPU
        try:
            assert AUTOCAST_CALLS[name](fn, x, weight).dtype == AUTOCAST_CALLS[name](F, x, weight).dtype
        finally:
            torch.set_autocast_enabled("cuda", was_enabled)
    assert recorder.calls, "torch's operator would trivially agree with itself"


@pytest.mark.parametrize("name", PLAIN)
def test_the_reference_back_end_is_as_accurate(name):
    inputs = CASES[name].inputs((12, 4, 75), offset=1e6)
    with fusednorm.use_backend("reference"):
        outputs = as_tuple(CASES[name].fused(*inputs))
    for got, want in zip(outputs, as_tuple(CASES[name].exact(*(x.double() for x in inputs))), strict=True):
        assert_near(got, want)

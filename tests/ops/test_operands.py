"""Tensors that are not what they seem, as sharding and offloading libraries leave them."""

import contextlib

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import fusednorm
import helpers
from cases import CASES, WITH_SAVED_MOMENTS
from fusednorm import functional as fn
from helpers import CustomOpCalls, as_tuple, assert_near, assert_parity, on_kernels, primitive_calls, randn

NAMES = {"x": "input", "r": "residual", "g": "gate", "w": "weight", "W": "weight", "b": "bias", "B": "bias"}
WITH_EVERY_OPERAND = [
    "std_mean",
    "add_layer_norm",
    "gated_rms_norm",
    "instance_norm",
    "batch_norm_add_relu",
    "group_norm_silu",
]
OPERANDS = [(name, index) for name in WITH_EVERY_OPERAND for index in range(len(CASES[name].roles))]
SAVED = [("std_mean", 0), ("layer_norm", 0), ("layer_norm", 1), ("gated_rms_norm", 1)]
SAVED += [
    (name, index) for name, index in OPERANDS if name.endswith("lu") and (name, index) != ("batch_norm_add_relu", 3)
]


def release(tensor, keeping=0):
    tensor.untyped_storage().resize_(keeping)


def in_a_flat_buffer(tensor):
    """As FSDP holds it. Its address is not null even when the buffer has no memory."""
    return torch.cat([tensor.flatten()] * 2)[tensor.numel() :].view(tensor.shape)


def backward(outputs, **options):
    y = as_tuple(outputs)[0]
    y.backward(torch.ones_like(y), **options)


@pytest.mark.parametrize(("name", "index"), OPERANDS)
def test_a_released_operand_is_named_on_every_path(backend, name, index):
    case = CASES[name]
    case.fused(*case.inputs())  # so that a plan exists
    for path in contextlib.nullcontext, CustomOpCalls, lambda: fusednorm.use_backend("reference"):
        for arrange, share in (torch.clone, 0), (torch.clone, 0.9), (in_a_flat_buffer, 0), (in_a_flat_buffer, 0.5):
            inputs = case.inputs()
            inputs[index] = spoilt = arrange(inputs[index])
            release(spoilt, int(share * spoilt.untyped_storage().nbytes()))
            with primitive_calls() as calls, pytest.raises(RuntimeError, match=NAMES[case.roles[index]]), path():
                case.fused(*inputs)
            assert not calls


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["running_mean", "running_var", "weight"])
def test_a_released_buffer_is_named_before_the_batch_is_counted(backend, training, name):
    norm, x = fusednorm.BatchNorm1d(3, device=helpers.DEVICE).train(training), randn(4, 3)
    norm(x)
    release(getattr(norm, name))
    with pytest.raises(RuntimeError, match=name):
        norm(x)
    assert norm.num_batches_tracked == training


def test_a_released_operand_under_torch_func_and_in_a_traced_graph(cpu):
    x, weight = randn(2, 3, 4), randn(4)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, w: fn.layer_norm(x, (4,), w))(x, weight)
    with pytest.raises(RuntimeError, match="weight must have shape"):
        graph(x, weight[:2])
    release(x)
    for call in graph, torch.vmap(lambda x, w: fn.layer_norm(x, (4,), w), (0, None)):
        with pytest.raises(RuntimeError, match="storage holds 0"):
            call(x, weight)


CHANGES = {
    "released": release,
    "emptied": lambda tensor: setattr(tensor, "data", tensor.new_empty(0)),
    "sharded": lambda tensor: setattr(tensor, "data", tensor.data[:2].clone()),
    "flattened": lambda tensor: setattr(tensor, "data", tensor.data.reshape(1, -1)),
}


@pytest.mark.parametrize(("name", "index"), SAVED)
@pytest.mark.parametrize("change", CHANGES)
def test_an_operand_that_changed_since_forward_is_named(backend, name, index, change):
    case = CASES[name]
    backward(case.fused(*(t.requires_grad_() for t in case.inputs())))
    for create_graph in False, True:
        inputs = [t.requires_grad_() for t in case.inputs()]
        y = as_tuple(case.fused(*inputs))[0]
        CHANGES[change](inputs[index])
        with primitive_calls() as calls, pytest.raises(RuntimeError, match=NAMES[case.roles[index]]):
            torch.autograd.grad(y, inputs, torch.ones_like(y), create_graph=create_graph)
        assert not calls


@pytest.mark.parametrize("name", WITH_EVERY_OPERAND)
def test_a_released_gradient_and_statistics_that_a_hook_spoilt(backend, name):
    inputs = [t.requires_grad_() for t in CASES[name].inputs(WITH_SAVED_MOMENTS)]
    y = as_tuple(CASES[name].fused(*inputs))[0]
    release(dy := torch.ones_like(y))
    with pytest.raises(RuntimeError, match=r"(dy|dspread) needs"):
        y.backward(dy)
    for spoil in torch.Tensor.double, lambda stats: stats[:1]:
        with saved_tensors_hooks(lambda t, spoil=spoil: spoil(t) if t.dim() == 2 else t, lambda t: t):
            outputs = CASES[name].fused(*inputs)
        with pytest.raises(RuntimeError, match="statistics"):
            backward(outputs)


def with_gaps(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def first_two_swapped(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor


def negated_twice(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("name", [*WITH_EVERY_OPERAND, "batch_norm_eval"])
@pytest.mark.parametrize("restore", [with_gaps, first_two_swapped, negated_twice])
def test_a_hook_may_return_the_same_values_in_any_form(backend, name, restore):
    def fused(*inputs):
        with saved_tensors_hooks(lambda saved: saved, restore):
            return CASES[name].fused(*inputs)

    assert_parity(fused, CASES[name].exact, *CASES[name].inputs((5, 4, 6)))


@pytest.mark.parametrize(("name", "index"), OPERANDS)
def test_any_operand_may_be_a_negative_view(backend, name, index):
    inputs = CASES[name].inputs()
    CASES[name].fused(*(t.detach().requires_grad_() for t in inputs))
    inputs[index] = negated_twice(inputs[index])
    grads = [negated_twice(randn(*y.shape, seed=4)) for y in as_tuple(CASES[name].exact(*inputs))]
    assert_parity(CASES[name].fused, CASES[name].exact, *inputs, grads=grads)


def test_running_statistics_may_be_negative_views(backend):
    x = randn(6, 3, offset=2)
    mean, var = (negated_twice(x.new_ones(3)) for _ in range(2))
    with on_kernels():
        assert_near(fn.batch_norm(x, mean, var, eps=0.0), x.double() - 1)
        fn.batch_norm(x, mean, var, training=True, momentum=0.5)
    assert_near(mean, 0.5 + x.double().mean(0) / 2)


def test_a_weight_of_zeros_with_no_memory(cpu):
    assert not fn.layer_norm(randn(2, 4), (4,), torch._efficientzerotensor(4)).any()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_tensors_take_torchs_path():
    norm, x = nn.BatchNorm2d(3).eval().requires_grad_(False), randn(2, 3, 4, 4)
    want = norm(x)
    assert_near(fusednorm.convert(norm)(x.to_mkldnn()).to_dense(), want)


@pytest.mark.filterwarnings("ignore")
def test_a_converted_model_is_quantised_and_a_norm_with_options_gets_advice():
    from torch.ao import quantization

    model, x = nn.Sequential(quantization.QuantStub(), nn.LayerNorm(8), quantization.DeQuantStub()).eval(), randn(16, 8)
    model.qconfig, want = quantization.get_default_qconfig(torch.backends.quantized.engine), model(x)

    def quantised():
        (observed := quantization.prepare(model))(x)
        return quantization.convert(observed)(x)

    fusednorm.convert(model)
    assert_near(quantised(), want, 0.1)
    model[1].out_dtype = torch.float32
    with pytest.raises(NotImplementedError, match=r"fusednorm\.revert"):
        quantised()

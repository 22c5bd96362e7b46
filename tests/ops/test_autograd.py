import itertools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from cases import CASES
from helpers import F64, as_tuple, assert_near, channels_last, on_kernels, randn

every_case = pytest.mark.parametrize("name", CASES)


def leaves(name, **options):
    return [x.requires_grad_() for x in CASES[name].inputs(dtype=F64, **options)]


def loss(outputs):
    return sum((y * randn(*y.shape, seed=5, dtype=y.dtype)).sin().sum() for y in as_tuple(outputs))


@every_case
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_gradcheck(backend, name, arrange):
    x, *rest = leaves(name, shape=(3, 4, 2, 3))
    inputs = (arrange(x.detach()).requires_grad_(), *rest)
    with on_kernels():
        assert gradcheck(
            CASES[name].fused, inputs, fast_mode=backend == "triton", check_batched_grad=True, check_forward_ad=True
        )


@every_case
def test_gradgradcheck(backend, name):
    with on_kernels():
        assert gradgradcheck(CASES[name].fused, leaves(name), fast_mode=True, check_fwd_over_rev=True)


@every_case
def test_derivatives_up_to_the_third_are_exact(backend, name):
    inputs = leaves(name)
    ours, exact = loss(CASES[name].fused(*inputs)), loss(CASES[name].exact(*inputs))
    for _ in range(3):
        got, want = (torch.autograd.grad(value, inputs, create_graph=True) for value in (ours, exact))
        for pair in zip(got, want, strict=True):
            assert_near(*pair, 1e-8)
        ours, exact = loss(got), loss(want)


@pytest.mark.parametrize(
    "name", ["add_layer_norm", "batch_norm_add", "batch_norm_add_relu", "batch_norm_eval_add_silu"]
)
def test_any_subset_of_inputs_may_need_gradients(backend, name):
    inputs = leaves(name)
    want = torch.autograd.grad(loss(CASES[name].exact(*inputs)), inputs)
    for needs in list(itertools.product([False, True], repeat=4))[1:]:
        subset = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
        with on_kernels():
            loss(CASES[name].fused(*subset)).backward()
        for x, need, gradient in zip(subset, needs, want, strict=True):
            assert (x.grad is not None) == need
            if need:
                assert_near(x.grad, gradient)


@every_case
def test_in_place_op_on_the_output_and_a_retained_graph(backend, name):
    inputs = leaves(name)
    y = as_tuple(CASES[name].fused(*inputs))[0]
    y = (y.clone() if name.endswith("add_relu") else y).mul_(2).relu_()  # as in torch, that ReLU saves its result
    want = torch.autograd.grad(loss((as_tuple(CASES[name].exact(*inputs))[0] * 2).relu()), inputs)
    for _ in range(2):
        with on_kernels():
            got = torch.autograd.grad(loss(y), inputs, retain_graph=True)
        for pair in zip(got, want, strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("name", ["std_mean", "batch_norm_add_relu", "group_norm"])
def test_a_hook_may_return_saved_tensors_in_another_layout(backend, name):
    x, *rest = leaves(name, shape=(3, 4, 2, 5))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        value = loss(CASES[name].fused(channels_last(x), *rest))
    with on_kernels():
        assert_near(*(torch.autograd.grad(v, x)[0] for v in (value, loss(CASES[name].exact(x, *rest)))))


@every_case
def test_inference_mode(backend, name):
    with torch.inference_mode(), on_kernels():
        inputs = CASES[name].inputs(dtype=F64)
        assert_near(as_tuple(CASES[name].fused(*inputs))[0], as_tuple(CASES[name].exact(*inputs))[0])


@pytest.mark.parametrize("name", ["var_mean", "layer_norm", "batch_norm"])
def test_changing_the_input_before_backward_is_an_error(backend, name):
    x, *rest = leaves(name)
    x = x.clone()
    value = loss(CASES[name].fused(x, *rest))
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("name", ["batch_norm_gelu", "group_norm_silu", "batch_norm_add", "add_layer_norm"])
def test_backward_saves_one_tensor_of_the_inputs_size(backend, name):
    outputs = as_tuple(CASES[name].fused(*leaves(name)))  # in torch 2.11 the node dies with its outputs
    saved = outputs[0].grad_fn.saved_tensors
    assert sum(tensor is not None and tensor.numel() >= 60 for tensor in saved) == 1


@every_case
def test_higher_derivatives_taken_piece_by_piece_are_exact(cpu, monkeypatch, name):
    monkeypatch.setattr("fusednorm.ops.second_order.FEWEST_ELEMENTS", 1)
    test_derivatives_up_to_the_third_are_exact(cpu, name)

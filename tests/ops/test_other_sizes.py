"""A plan serves every size that its key leaves open. So layers of other sizes take turns here, on each path."""

import contextlib
import random

import pytest
import torch

import fusednorm
from cases import CASES, Case
from fusednorm import functional as fn
from helpers import (
    F64,
    CustomOpCalls,
    as_tuple,
    assert_near,
    channels_last,
    exact_channel_norm,
    exact_row_norm,
    on_kernels,
    randn,
)

# With no parameters, nothing but the input shows a layer's size.
BARE = {
    "bare_layer_norm": Case(lambda x: fn.layer_norm(x, x.shape[-1:]), exact_row_norm, "x"),
    "bare_batch_norm": Case(lambda x: fn.batch_norm(x, None, None, training=True), exact_channel_norm, "x"),
    "bare_group_norm": Case(lambda x: fn.group_norm(x, 2), lambda x: exact_channel_norm(x, groups=2), "x"),
    "bare_instance_norm": Case(fn.instance_norm, lambda x: exact_channel_norm(x, groups=x.shape[1]), "x"),
}
ALL = CASES | BARE


class Layer(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, *inputs):
        return [y.sin() for y in as_tuple(self.case.fused(*inputs))]


def drawn_inputs(case, seed, layers):
    draw = random.Random(seed)
    for _ in range(layers):
        shape = draw.choice([2, 3, 5]), draw.choice([2, 4, 6, 16]), draw.choice([1, 2, 3, 9]), draw.choice([3, 8, 37])
        arrange = draw.choice([torch.clone, torch.clone, channels_last])
        yield [(arrange(t) if t.shape == shape else t).requires_grad_() for t in case.inputs(shape, F64)]


def assert_each_layer_is_right(case, run, layers):
    leaves = [leaf for inputs in layers for leaf in inputs]
    with on_kernels():
        results = [y for outputs in run(layers) for y in outputs]
        seeds = [randn(*y.shape, seed=1, dtype=F64) for y in results]
        got = torch.autograd.grad(results, leaves, seeds)
    exact = [y.sin() for inputs in layers for y in as_tuple(case.exact(*inputs))]
    want = torch.autograd.grad(exact, leaves, seeds)
    for pair in zip([*results, *got], [*exact, *want], strict=True):
        assert_near(*pair, 1e-9)


@pytest.mark.parametrize("around", [contextlib.nullcontext, CustomOpCalls, fusednorm.recompute_norms])
@pytest.mark.parametrize("name", ALL)
def test_layers_of_other_sizes_in_eager_mode(cpu, name, around):
    def run(layers):
        with around():
            return [Layer(ALL[name])(*inputs) for inputs in layers]

    assert_each_layer_is_right(ALL[name], run, list(drawn_inputs(ALL[name], name, 12)))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "recompute"), [("aot_eager", False), ("aot_eager", True), ("fusednorm", True)])
@pytest.mark.parametrize("name", [name for name in ALL if "rms" not in name and "eval" not in name])
def test_layers_of_other_sizes_in_one_graph(cpu, name, compiler, recompute):
    """A compiler gets the maths of the norms that are left out here, so they have no plans."""
    torch.compiler.reset()
    layer = Layer(ALL[name])
    if recompute:
        vars(layer)[fusednorm.compat.RECOMPUTES] = True
    run = torch.compile(lambda layers: [layer(*inputs) for inputs in layers], backend=compiler, dynamic=False)
    assert_each_layer_is_right(ALL[name], run, list(drawn_inputs(ALL[name], name, 5)))

"""A fused result is fitted to its readers, none of which may be able to tell."""

import os
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusednorm
import helpers
from fusednorm.graph import fusing, readers
from fusing import assert_same, fused, observed
from helpers import BF16, F16, F32, channels_last, on_kernels, randn


@pytest.fixture
def fitted(monkeypatch):
    """Each match, as it was fitted."""
    matches = []

    def fit(match):
        matches.append(readers.fitted_to_its_readers(match))
        return matches[-1]

    torch.compiler.reset()
    monkeypatch.setattr(fusing, "fitted_to_its_readers", fit)
    return matches


def autocast(dtype=BF16):
    return lambda: torch.autocast(helpers.DEVICE, dtype)


def unfitted(program, inputs, around):
    with mock.patch.object(fusing, "fitted_to_its_readers", lambda match: match):
        found = observed(fused(program), inputs, around=around)
    torch.compiler.reset()
    return found


def program_of(*lines):
    namespace = {"torch": torch, "F": F, "seen": []}
    exec("\n    ".join(["def program(x, w, m, k):", *lines]), namespace)
    return namespace["program"]


def operands(dtype=F32):
    """An image, a weight for a norm, a matrix and a convolution's kernel."""
    x, kernel = channels_last(randn(2, 8, 8, 8, dtype=dtype)), channels_last(randn(8, 8, 3, 3, seed=3, dtype=dtype))
    return x, randn(8, seed=1, dtype=dtype), randn(8, 8, seed=2, dtype=dtype), kernel


@pytest.mark.parametrize(
    ("norm", "reader", "is_half"),
    [
        ("F.layer_norm(x, (8,), w, w)", "F.linear(y, m)", True),
        ("F.rms_norm(x, (8,), w)", "y.permute(0, 2, 3, 1).reshape(-1, 8) @ m", True),
        ("F.silu(F.group_norm(x, 2, w, w))", "F.conv2d(F.dropout(y, 0.0), k)", True),
        ("F.instance_norm(x).relu()", "F.conv2d(F.pad(y, (1, 1)), k)", True),
        ("F.layer_norm(x, (8,), w, w)", "F.linear(y, m), F.linear(y, m.t())", False),
        ("F.layer_norm(x, (8,), w, w)", "F.linear(y, m), y", False),
        ("F.layer_norm(x, (8,), w, w)", "F.linear(F.dropout(y, 0.3), m)", False),
        ("F.layer_norm(x, (8,), w, w)", "F.linear(F.pad(y, (0, 0, 1, 1), value=0.1), m)", False),
        ("F.layer_norm(x, (8,), w, w)", "F.linear(y, m).to(y.dtype) + y.new_ones(())", False),
    ],
)
def test_a_result_is_half_only_for_one_reader_that_would_round_it(backend, fitted, norm, reader, is_half):
    program = program_of(f"y = {norm}", f"return {reader}")
    want = unfitted(program, operands(), autocast())
    with on_kernels():
        got = observed(fused(program), operands(), around=autocast())
    assert [match.out_dtype for match in fitted] == [BF16 if is_half else None]
    assert got[0].stride() == want[0].stride()
    assert_same(got, want, 1e-2 if "conv" in reader else 1e-6)  # another layout may get another convolution
    assert "conv" in reader or torch.equal(got[0], want[0])


def test_another_autocast_dtype_gets_another_plan(cpu, fitted):
    program = fused(plain := program_of("return F.linear(F.layer_norm(x, (8,), w, w), m)"))
    for around in autocast(BF16), autocast(F16), torch.enable_grad, autocast(BF16):
        assert_same(observed(program, operands(), around=around), observed(plain, operands(), around=around), 2e-2)
    assert [match.out_dtype for match in fitted] == [BF16, F16, None]


def test_under_another_compiler_a_converted_model_is_fitted_too(cpu, fitted):
    plain = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)).to(memory_format=torch.channels_last)
    want = observed(plain, operands()[:1], plain, autocast())
    compiled = torch.compile(fusednorm.convert(plain), backend="aot_eager")
    assert_same(observed(compiled, operands()[:1], plain, autocast()), want, 2e-2)
    assert [match.out_dtype for match in fitted] == [BF16]


@pytest.mark.parametrize(
    ("reader", "keeps_it"),
    [
        ("F.conv2d(y, k)", True),
        ("F.conv2d(y, k), F.conv2d(y, k * 2)", True),
        ("F.linear(y.flatten(2).transpose(1, 2), m)", True),
        ("F.linear(y.view(2, 8, 64).transpose(1, 2), m)", False),
        ("F.conv2d(y, k), y", False),
        ("F.conv2d(y, k), y + 1", False),
    ],
)
def test_a_result_stays_channels_last_only_if_no_reader_can_tell(backend, fitted, reader, keeps_it):
    program = program_of("y = F.silu(F.instance_norm(x, weight=w))", f"return {reader}")
    with on_kernels():
        got = observed(fused(program), operands())
    want = observed(program, operands())
    assert [match.call.order for match in fitted] == [(0, 2, 3, 1) if keeps_it else ()]
    assert_same(got, want, 1e-5)
    assert [y.stride() for y in got[:2]] == [y.stride() for y in want[:2]]


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("ending", ["(z + x).relu()", "z + x", "F.silu(z)", "z"])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_two_readers_gradients_are_added_as_autograd_adds_them(
    backend, fitted, request, dtype, ending, arrange, is_streamed
):
    if is_streamed:
        request.getfixturevalue("small_triton_tiles")
    program = program_of("z = F.batch_norm(x * 2, None, None, w, w, True)", f"y = {ending}", "return y.sin(), y.cos()")
    inputs = arrange(operands(dtype)[0]), *operands(dtype)[1:]
    want = unfitted(program, inputs, torch.enable_grad)
    with on_kernels("channels_backward"):
        got = observed(fused(program), inputs)
    assert [match.call.has_two_readers for match in fitted] == [True]
    assert_same(got, want, 1e-6)


@pytest.mark.parametrize("used", [0, 1])
def test_one_of_two_readers_may_have_no_gradient(backend, fitted, used):
    program = program_of("y = F.batch_norm(x, None, None, w, w, True).relu()", "return y.sin(), y.cos()")
    compiled = fused(program)
    got, want = (observed(lambda *given, call=call: call(*given)[used], operands()) for call in (compiled, program))
    assert [match.call.has_two_readers for match in fitted] == [True]
    assert_same(got, want, 1e-5)


def test_two_readers_have_second_derivatives(backend, fitted):
    program = program_of("y = F.batch_norm(x, None, None, w, w, True)", "return y.sin() * y.cos()")
    found = []
    for call in fused(program), program:
        x, *others = operands(torch.float64)
        (dx,) = torch.autograd.grad(call(x.requires_grad_(), *others).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(dx.square().sum(), x))
    assert [match.call.has_two_readers for match in fitted] == [True]
    assert_same(*found, 1e-9)


NORMS = [
    "F.layer_norm({a}.float(), (8,), w, w)",
    "F.rms_norm({a}.float(), (8,), w, 1e-3)",
    "F.silu(F.group_norm({a}.float(), 2, w, w))",
    "F.instance_norm({a}.float())",
    "F.batch_norm({a}.float(), None, None, w, w, True)",
    "F.silu(F.batch_norm({a}.float(), None, None, w, w, True) + {b})",
]
BETWEEN = [
    "{a}.transpose(2, 3)",
    "{a}.reshape(2, 8, 64).reshape(2, 8, 8, 8)",
    "{a}.roll(1, 2)",
    "{a}.contiguous()",
    "F.dropout({a}, 0.0)",
    "{a}.mul_(0.5)",
    "{a}; {a}.register_hook(lambda grad: grad * 2)",
    "{a}; {a}.detach().add_(1)",
    "{a}; seen.append({a}.dtype)",
]
READERS = ["F.linear({a}, m)", "{a} @ m", *["F.conv2d({a}, k, None, 1, 1)"] * 2, "{a}.sin()", "({b} * 1).add_({a})"]


def random_lines(rng):
    lines, names, results = [], ["x"], []

    def add(template, operand):
        lines.append(f"v{len(names)} = " + template.format(a=operand, b=rng.choice(names)))
        names.append(f"v{len(names)}")
        return names[-1]

    latest = "x"
    for _ in range(rng.randint(1, 2)):
        y = add(rng.choice(NORMS), latest)
        for _ in range(rng.choice([1, 1, 2, 3])):
            latest = add(rng.choice(READERS), add(rng.choice(BETWEEN), y) if rng.random() < 0.4 else y)
            results.append(latest)
    leaving = [rng.choice(names[1:])] * (rng.random() < 0.3)
    return [*lines, f"return {', '.join(results + leaving)},"]


def test_random_programs_under_autocast(cpu, fitted):
    """FUSEDNORM_PROGRAMS asks for more of them."""
    rng, said, remaining = random.Random(0), Counter(), int(os.environ.get("FUSEDNORM_PROGRAMS", "50"))
    while remaining:
        lines = random_lines(rng)
        plain, program = program_of(*lines), program_of(*lines)
        try:
            want = observed(plain, operands(), around=autocast(F16))
            if "register_hook" in "".join(lines):
                torch.compiler.reset()
                observed(torch.compile(program_of(*lines), backend="eager"), operands(), around=autocast(F16))
        except RuntimeError:  # torch's own check of in-place writes, which a hook sets off under torch 2.11's Dynamo
            continue
        torch.compiler.reset()
        try:
            got = observed(fused(program), operands(), around=autocast(F16))
            assert_same(got, want, 1e-2)
            assert [y.stride() for y in got[:-8]] == [y.stride() for y in want[:-8]]
            assert program.__globals__["seen"] == plain.__globals__["seen"]
        except Exception as error:
            error.add_note("\n".join(lines))
            raise
        remaining -= 1
    for match in fitted:
        said["half"] += match.out_dtype is not None
        said["layout"] += match.call is not None and bool(match.call.order)
        said["two"] += match.call is not None and match.call.has_two_readers
    assert min(said.values()) >= 2, said

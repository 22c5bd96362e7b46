"""Compiles what the launchers really pass for one GPU, with none present, and prints it as JSON.

Run in its own process: Triton decides at import whether it interprets.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusednorm
from cases import CASES
from fusednorm import functional as fn
from fusednorm.kernels.contracts import NO_ACTIVATION, STATE_PLANES, ChannelNorm, ChannelOperands, RebuildOperands
from fusednorm.kernels.triton import cards
from fusednorm.kernels.triton.configs import Key
from fusednorm.kernels.triton.launch import Build, direct_devices
from fusednorm.ops import channels, dispatch
from fusednorm.ops.channel_norm import channel_norm
from fusednorm.ops.plans import forget_plans
from helpers import ARRANGEMENTS, BF16, F16, F32, F64, as_tuple, channels_last

REGISTERS = 72
SHARED_BYTES = {"80": 163 * 1024, "86": 99 * 1024, "90": 227 * 1024, "gfx942": 64 * 1024}  # for one program


def differentiate(call, *inputs):
    leaves = [x.requires_grad_() for x in inputs]
    outputs = as_tuple(call(*leaves))
    torch.autograd.grad(outputs, leaves, [torch.empty_like(y) for y in outputs])


def case(name, shape, dtype, arrange=lambda x: x):
    differentiate(CASES[name].fused, *(arrange(x) if x.dim() > 1 else x for x in CASES[name].inputs(shape, dtype)))


def rebuilt(x, norm, *others):
    """Nothing is computed, so the checksums are not compared."""
    with fusednorm.recompute_norms(), mock.patch("fusednorm.recompute.values.verify"):
        differentiate(lambda x, *others: fn.rms_norm(norm(x * x, *others).sin(), x.shape[-1:]), x, *others)


def residual_block(h, weight, bias):
    return fn.batch_norm(h, None, None, weight, bias, True).add_(h).relu_()


def each_arrangement():
    for rules in ARRANGEMENTS.values():
        with mock.patch.object(cards, "on_trial", {Key("owned"): rules}):
            forget_plans()
            yield
    forget_plans()


def every_kernel():
    case("add_layer_norm", (2, 20000), BF16)
    for _ in each_arrangement():
        case("batch_norm_add_relu", (3, 16, 64), BF16, channels_last)
    case("var_mean", (5000, 2), F16)
    case("var_mean", (3, 768), BF16)
    case("channel_layer_norm", (3, 16, 64), BF16)
    rebuilt(torch.empty(3, 256), lambda h: fn.layer_norm(h, (256,)).to(BF16))
    rebuilt(channels_last(torch.empty(3, 16, 64, dtype=BF16)), residual_block, torch.empty(16), torch.empty(16))


def every_option():
    for dtype in F16, F32, F64:
        case("layer_norm", (3, 256), dtype)
    for _ in each_arrangement():
        case("batch_norm", (3, 16, 49), BF16)
        case("batch_norm", (3, 16, 64), F32)
        case("batch_norm_gelu", (3, 16, 64), F64, channels_last)
        case("group_norm_silu", (3, 16, 64), BF16, channels_last)
        differentiate(lambda x: fn.batch_norm(x, None, None, training=True, activation="relu"), torch.empty(3, 16))
        for momentum in 0.1, None:
            fusednorm.BatchNorm1d(16, momentum=momentum)(torch.empty(3, 16, 64, dtype=BF16))
        for_two = ChannelNorm("batch_norm", 1e-5, activation="relu", has_two_readers=True)
        differentiate(
            lambda x, r, n=for_two: channel_norm(n, ChannelOperands(x, r)), *torch.empty(2, 3, 16, 64, dtype=BF16)
        )
    with mock.patch.object(cards, "on_trial", {Key("rows_forward"): {"late": False}}):
        forget_plans()
        case("layer_norm", (3, 256), BF16)
    forget_plans()
    for width in 256, 20000:
        differentiate(lambda x: fn.layer_norm(x, x.shape[-1:]), torch.empty(3, 2, width, dtype=BF16)[:, 0])
    differentiate(lambda x: fusednorm.std(x, 1), torch.empty(3, 37, dtype=F64))
    case("group_norm_silu", (3, 20, 64), BF16)
    rebuilt(torch.empty(3, 6, 35, dtype=F64), lambda h: fn.group_norm(h, 2, activation="silu"))
    rebuilt(torch.empty(3, 16, 49, dtype=F16), lambda h: fn.batch_norm(h, None, None, training=True))
    rebuilt(torch.empty(3, 256), lambda h: fn.group_norm(h, 2).to(BF16))
    rebuilt(torch.empty(3, 256, dtype=BF16), lambda h: fn.layer_norm(h, (256,)) * torch.nn.functional.silu(h))
    rebuilt(
        torch.empty(2, 16, 2, 3000, dtype=BF16),
        lambda h, p: fn.rms_norm(h[:, :, 0], (3000,), scale=p, shift=p, gate=h[:, :, 1], activation="silu"),
        torch.empty(2, 1, 3000, dtype=BF16),
    )
    fn.layer_norm(torch.empty(3 * 256 + 1)[1:].view(3, 256), (256,))
    case("add_rms_norm", (3, 250), BF16)
    case("ada_layer_norm", (3, 5, 256), BF16)
    case("ada_layer_norm", (2, 2, 20000), F16)
    differentiate(lambda x: fn.rms_norm(x, (16,), dim=1), torch.empty(3, 16, 7))
    for activation, width in ("silu", 256), ("leaky_relu", 9000):
        x, gate, bias = torch.empty(3, width, dtype=BF16), torch.empty(3, width, dtype=BF16), torch.empty(width)
        differentiate(
            lambda x, gate, bias, a=activation: fn.layer_norm(x, bias.shape, None, bias, gate=gate, activation=a),
            x,
            gate,
            bias,
        )
    for activation in "relu6", "hardswish", "sigmoid", "gelu_tanh":
        differentiate(lambda x, a=activation: fn.rms_norm(x, (8,), activation=a), torch.empty(3, 8, dtype=F64))
    for name in "layer_norm", "rms_norm", "channel_layer_norm", "group_norm", "batch_norm", "var_mean":
        case(name, (3, 6, 7), F32)  # so short that a thread has one term of a sum
    case("rms_norm", (2, 20000), F64)
    case("batch_norm_eval_add_silu", (3, 16, 49), F16)
    case("batch_norm_eval", (1, 2, 1), F16)
    differentiate(lambda x: fn.layer_norm(x, (20000,)), torch.empty(2, 20000, dtype=F16))
    case("std_mean", (3, 16), F64)
    differentiate(lambda x: fusednorm.std(x, 1), torch.empty(2, 100_000))
    differentiate(lambda x: fusednorm.var_mean(x, 1)[1], torch.empty(2, 3, 4096, dtype=BF16))
    differentiate(
        lambda x, r: fn.add_layer_norm(x, r, (1,), out_dtype=BF16), torch.empty(1, 1, dtype=BF16), torch.empty(1, 1)
    )
    weight = torch.empty(256)
    differentiate(lambda w: fn.layer_norm(torch.empty(3, 256), (256,), w), weight)
    huge = torch.empty(2**11, 2**10, 2**10 + 8, dtype=BF16)  # never touched, so never resident
    differentiate(lambda x: fn.batch_norm(x, None, None, training=True), huge)
    differentiate(lambda x: fusednorm.var(x, (0, 2)), huge)
    given = RebuildOperands(huge, None, None, None, torch.empty(STATE_PLANES, huge.shape[1]))
    channels.rebuilding(ChannelNorm("batch_norm", 1e-5, backend="triton"), NO_ACTIVATION, given)(given)


class StubLauncher:
    """Stands for the driver's, and keeps the arguments of each launch."""

    calls = []  # noqa: RUF012

    def __init__(self, *_):
        pass

    def __call__(self, *arguments):
        self.calls.append(arguments)


def stub_driver(arch):
    target = GPUTarget("cuda", int(arch), 32) if arch.isdigit() else GPUTarget("hip", arch, 64)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 7)
    driver.launcher_cls = StubLauncher
    driver.utils.get_device_properties.return_value = {"max_shared_mem": SHARED_BYTES[arch]}
    driver.utils.load_binary.return_value = (1, 2, REGISTERS, 0, 1024)
    triton.runtime.driver.set_active(driver)


def as_the_driver_sees(arguments):
    """Without the three that only hooks use."""
    values = [a.data_ptr() if isinstance(a, torch.Tensor) else 0 if a is None else a for a in arguments]
    return values[:6] + values[9:]


def thread_shapes(ttgir):
    """The threads of a warp along each axis, for every load of a tile."""
    layouts = dict(re.findall(r"(#blocked\d*) = .*threadsPerWarp = (\[.*?\])", ttgir))
    return [json.loads(layouts[name]) for name in re.findall(r"tt\.load .*tensor<\d+x.*(#blocked\d*)>", ttgir)]


def shuffled_products(ptx):
    """How often a thread hands a product to another, in a reduction."""
    products = set(re.findall(r"\bmul(?:\.rn)?\.f(?:32|64)\s+(%\w+),", ptx))
    for targets, source in re.findall(r"\b(?:mov\.b32|mov\.b64|cvt\.u32\.u64)\s+(%\w+|\{.*?\}), (%\w+);", ptx):
        if source in products:
            products.update(re.findall(r"%\w+", targets))
    return sum(source in products for source in re.findall(r"shfl\.sync\.bfly\.b32\s+%\w+, (%\w+)", ptx))


def rounded_constants(ptx):
    """The float64 constants that fill a float32's digits and no more, as one does that has been through that type."""
    found = {int(digits, 16) for digits in re.findall(r"\b0[dD]([0-9A-F]{16})", ptx)}
    return [hex(bits) for bits in found if bits % 2**29 == 0 and bits % 2**37]


def describe(build, code, programs, tensors):
    launcher, ptx = build.launcher, code.asm.get("ptx", "")
    present = {name: tensor is not None for name, tensor in zip(launcher.function.arg_names, tensors, strict=False)}
    after_reduction = re.split(r"shfl\.sync", ptx, maxsplit=1)[-1]
    return {
        "kernel": launcher.function.__name__,
        "binary": len(code.kernel),
        "options": present | dict(zip(launcher.constants, build.constants, strict=True)),
        "numbers": sorted({code.src.signature[name] for name in launcher.numbers}),
        "programs": programs,
        "wave": build.wave,
        "warps": build.warps,
        "shuffled_products": shuffled_products(ptx),
        "rounded_constants": rounded_constants(ptx),
        "wide_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.cg\.shared\.global.*, 0x10", ptx)),
        "loads_after_reduction": after_reduction.count("ld.global"),
        "thread_shapes": thread_shapes(code.asm["ttgir"]),
    }


def main(arch):
    stub_driver(arch)
    bind, report = Build.bind, []

    def bind_and_compare(build, programs, **numbers):
        direct, launcher = bind(build, programs, **numbers), build.launcher

        def launch(*tensors):
            direct(*tensors)
            scalars = [numbers[name] for name in launcher.numbers]
            code = launcher.function[(programs,)](*tensors, *scalars, *build.constants, num_warps=build.warps)
            ours, tritons = map(as_the_driver_sees, StubLauncher.calls[-2:])
            StubLauncher.calls.clear()  # a tensor that is still held is not dropped, and so not rebuilt
            is_same_code = code is build.compiled or code in build.misaligned.values()
            report.append(describe(build, code, programs, tensors) | {"same_launch": ours == tritons and is_same_code})

        return launch

    if arch.isdigit():
        direct_devices.add(-1)
    with (
        mock.patch.object(Build, "bind", bind_and_compare),
        mock.patch.object(dispatch, "choose", return_value=("triton", "")),
    ):
        every_kernel()
        if arch == "90":
            every_option()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])

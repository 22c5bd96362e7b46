"""Compiles what the launchers really pass for one GPU, with none present, and prints it as JSON.

Run in its own process: Triton decides at import whether it interprets.
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusednorm
from cases import CASES
from fusednorm import functional as fn
from fusednorm import kernels
from fusednorm.kernels.triton.launch import Launcher
from helpers import BF16, F16, F32, F64, as_tuple, channels_last


def differentiate(call, *inputs):
    leaves = [x.requires_grad_() for x in inputs]
    outputs = as_tuple(call(*leaves))
    torch.autograd.grad(outputs, leaves, [torch.empty_like(y) for y in outputs])


def workloads():
    def case(name, shape, dtype, arrange=lambda x: x):
        differentiate(CASES[name].fused, *(arrange(x) if x.dim() > 1 else x for x in CASES[name].inputs(shape, dtype)))

    for dtype in BF16, F16, F32, F64:
        case("layer_norm", (3, 256), dtype)
        case("batch_norm", (3, 16, 64), dtype, channels_last if dtype in (F16, F64) else torch.clone)
    case("add_rms_norm", (3, 250), BF16)
    case("add_layer_norm", (2, 20000), BF16)
    case("rms_norm", (2, 20000), F64)
    case("batch_norm_add_relu", (3, 16, 64), BF16, channels_last)
    case("batch_norm_eval_add_silu", (3, 16, 49), F16)
    case("batch_norm_eval", (1, 2, 1), F16)
    case("batch_norm_gelu", (3, 16, 64), F64, channels_last)
    case("group_norm_silu", (3, 16, 64), BF16, channels_last)
    differentiate(lambda x: fn.batch_norm(x, None, None, training=True, activation="relu"), torch.empty(3, 16))
    differentiate(lambda x: fn.layer_norm(x, (20000,)), torch.empty(2, 20000, dtype=F16))
    case("var_mean", (5000, 2), F16)
    case("std_mean", (3, 16), F64)
    differentiate(
        lambda x, r: fn.add_layer_norm(x, r, (1,), out_dtype=BF16), torch.empty(1, 1, dtype=BF16), torch.empty(1, 1)
    )
    weight = torch.empty(256)
    differentiate(lambda w: fn.layer_norm(torch.empty(3, 256), (256,), w), weight)
    for momentum in 0.1, None:
        fusednorm.BatchNorm1d(16, momentum=momentum)(torch.empty(3, 16, 64, dtype=BF16))
    huge = torch.empty(2**11, 2**10, 2**10 + 8, dtype=BF16)  # never touched, so never resident
    differentiate(lambda x: fn.batch_norm(x, None, None, training=True), huge)


def stub_driver(arch):
    target = GPUTarget("cuda", int(arch), 32) if arch.isdigit() else GPUTarget("hip", arch, 64)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 7)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**16}
    driver.utils.load_binary.return_value = (1, 2, 32, 0, 1024)
    triton.runtime.driver.set_active(driver)
    return driver.launcher_cls.return_value


def main(arch):
    start_kernel, report = stub_driver(arch), []

    def launch(self, programs, *arguments):
        # The first call goes through Triton's binder, and the second around it.
        self.builds.clear()
        for _ in range(2):
            self.run_compiled(0, programs, *arguments)
        (build,) = self.builds.values()
        bound, direct = (
            [a for a in call.args if type(a).__name__ != "LazyDict"] for call in start_kernel.call_args_list
        )
        start_kernel.reset_mock()
        names, signature = self.function.arg_names, build.src.signature
        report.append(
            {
                "kernel": self.function.__name__,
                "binary": len(build.asm["cubin" if arch.isdigit() else "hsaco"]),
                "same_launch": all(a is b or a == b for a, b in zip(bound, direct, strict=True)),
                "options": {
                    name: str(value is not None if not name.isupper() else value)
                    for name, value in zip(names, [*arguments[1], *arguments[2], *arguments[3]], strict=True)
                },
                "numbers": sorted({signature[name] for name in names[len(arguments[1]) :][: len(arguments[2])]}),
            }
        )

    with (
        mock.patch.object(Launcher, "__call__", launch),
        mock.patch.object(kernels, "choose", return_value="triton"),
        mock.patch("torch.version.hip", None),
    ):
        workloads()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])

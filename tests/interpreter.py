"""Makes Triton's interpreter round as a GPU does, and run several times as fast."""

import dataclasses
import functools

import numpy as np
import torch


def _convert_halves_exactly(interpreter):
    """It truncates to bfloat16, and misreads its subnormals."""
    convert = interpreter._convert_float

    def convert_exactly(data, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            return torch.from_numpy(np.array(data, np.float32)).bfloat16().view(torch.uint16).numpy()
        if source.is_bf16() and target.is_fp32():
            return data.astype(np.uint32) << 16
        return convert(data, source, target, mode)

    interpreter._convert_float = convert_exactly


def _patch_the_language_once_a_launch(interpreter):
    """It does so for every call of a device function."""
    kind, patched = interpreter.InterpretedFunction, set()
    call, run = kind.__call__, kind.run

    def call_quickly(function, *args, **kwargs):
        module = function.fn.__module__
        if module.startswith("fusednorm") or module in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(module)
        return call(function, *args, **kwargs)

    kind.__call__, kind.run = call_quickly, lambda *args, **kwargs: patched.clear() or run(*args, **kwargs)


@functools.cache
def prepare():
    from triton.runtime import interpreter

    from fusednorm.kernels.triton import occupancy

    _convert_halves_exactly(interpreter)
    _patch_the_language_once_a_launch(interpreter)
    # These checks are computed and then dropped, outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Programs run one by one, and a small card has fewer of them.
    gpu = occupancy.gpu
    occupancy.gpu = lambda device: gpu(device)._replace(multiprocessors=2) if device < 0 else gpu(device)

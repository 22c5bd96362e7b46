import gc
import json
from collections import defaultdict
from pathlib import Path

import pytest

from helpers import run_python

SWITCHES = {"STREAM", "CENTER", "DWEIGHT", "DBIAS", "INTERLEAVED", "HUGE", "POOLED", "ONLY_CENTRE", "ROOT", "BLEND"}
OPTIONAL = {"residual", "weight", "bias", "dtotal", "dresidual", "dweight", "dbias", "sums", "batches", "running_mean"}


@pytest.mark.parametrize("arch", ["80", "90", "gfx942"])
def test_every_kernel_and_option_compiles_with_no_gpu(arch):
    pytest.importorskip("triton")
    from fusednorm.kernels.triton.launch import Launcher

    launches = json.loads(run_python(Path(__file__).with_name("compile_for_gpu.py"), arch, TRITON_INTERPRET="0").stdout)
    seen = defaultdict(set)
    for entry in launches:
        assert entry["binary"] > 0 and entry["same_launch"], entry
        assert set(entry["numbers"]) <= {"i64", "fp64"}, "a build may not depend on a number, nor round one to float32"
        for name, value in entry["options"].items():
            seen[entry["kernel"], name].add(value)
    kernels = {launcher.function.fn.__name__ for launcher in gc.get_objects() if type(launcher) is Launcher}
    assert {kernel for kernel, _ in seen} == kernels
    for (kernel, name), values in seen.items():
        if name == "ACTIVATION":
            assert values == {"None", "relu", "silu", "gelu"}, kernel
        elif name in SWITCHES | OPTIONAL:
            assert values == {"True", "False"}, (kernel, name)

"""Plans the calls that need the most of a card, with none present, and prints as JSON what each launch would take.

Run in its own process: Triton decides at import whether it interprets.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import triton
from compile_for_gpu import case, stub_driver

from fusednorm.kernels.triton.launch import Build
from fusednorm.ops import dispatch
from helpers import BF16, F32, F64, channels_last


def registers_and_spills(files):
    """As the driver would report them, from the files in Triton's cache."""
    by_suffix = {Path(name).suffix: path for name, path in files.items()}
    if ".cubin" in by_suffix:
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", by_suffix[".cubin"]]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    else:
        found = re.search(r"; NumVgprs: (\d+).*?; ScratchSize: (\d+)", Path(by_suffix[".amdgcn"]).read_text(), re.S)
    return int(found[1]), int(found[2]) // 4


def heavy_calls():
    case("layer_norm", (5, 8192), BF16)
    case("add_layer_norm", (5, 8192), F32)
    case("add_rms_norm", (5, 16384), F32)
    case("gated_rms_norm", (5, 4096), F32)
    case("batch_norm_add_relu", (4096, 64, 4), F64, channels_last)


def main(arch, calls=heavy_calls):
    stub_driver(arch)
    load, bind, report = triton.runtime.driver.active.utils.load_binary, Build.bind, []

    def before_loading(module, function, name, files, key):
        load.return_value = (1, 2, *registers_and_spills(files), 1024)

    def noting(build, programs, **numbers):
        def launch(*tensors):
            compiled = build.compiled
            used = {"registers": compiled.n_regs, "spills": compiled.n_spills, "shared": compiled.metadata.shared}
            constants = dict(zip(build.launcher.constants, build.constants, strict=True))
            report.append({"kernel": compiled.name, "warps": build.warps, **used, **constants})

        bind(build, programs, **numbers)
        return launch

    triton.knobs.runtime.kernel_load_start_hook.add(before_loading)
    with mock.patch.object(Build, "bind", noting), mock.patch.object(dispatch, "choose", return_value=("triton", "")):
        calls()
    return report


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))

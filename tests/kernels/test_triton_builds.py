import functools
import gc
import json
from collections import defaultdict
from pathlib import Path

import pytest

from fusednorm.kernels.contracts import ACTIVATIONS
from helpers import run_python

pytest.importorskip("triton")
SWITCHES = {"STREAM", "CENTER", "DWEIGHT", "DBIAS", "INTERLEAVED", "HUGE", "POOLED", "ROOT", "BLEND"}
SWITCHES |= {"STRIDED", "GROUPED", "COUNTS", "GATED", "LATE"}
# No call gives these both values.
FIXED = {("columns_forward_kernel", "HUGE"), ("columns_backward_kernel", "HUGE")}
OPTIONAL = {
    "gate",
    "factor",
    "second_dy",
    "residual",
    "weight",
    "bias",
    "dtotal",
    "dresidual",
    "dweight",
    "dbias",
    "sums",
    "batches",
    "running_mean",
}
on_sm_90 = pytest.mark.xdist_group("sm_90")


@functools.cache
def launches(arch):
    return json.loads(run_python(Path(__file__).parents[1] / "compile_for_gpu.py", arch, TRITON_INTERPRET="0").stdout)


def launches_of(*kernels):
    found = [entry for entry in launches("90") if entry["kernel"] in kernels]
    assert found
    return found


@pytest.mark.parametrize("arch", ["80", pytest.param("90", marks=on_sm_90), "gfx942"])
def test_every_kernel_compiles_and_is_launched_as_triton_would(arch):
    from fusednorm.kernels.triton.launch import Launcher

    for entry in launches(arch):
        assert entry["binary"] > 0 and entry["same_launch"], entry
        assert set(entry["numbers"]) <= {"i64", "fp64"}, "a build may not depend on a number, nor round one to float32"
    kernels = {launcher.function.fn.__name__ for launcher in gc.get_objects() if type(launcher) is Launcher}
    assert {entry["kernel"] for entry in launches(arch)} == kernels - {"probe_kernel"}


@on_sm_90
def test_every_option_compiles():
    seen = defaultdict(set)
    for entry in launches("90"):
        for name, value in entry["options"].items():
            seen[entry["kernel"], name].add(value)
    assert {key for key, values in seen.items() if key[1] in SWITCHES | OPTIONAL and values != {True, False}} == FIXED
    for kernels in ("normalize_kernel", "rows_forward_kernel"), ("grad_input_kernel", "rows_backward_kernel"):
        assert set().union(*(seen[kernel, "ACTIVATION"] for kernel in kernels)) == set(ACTIVATIONS)
    for kernel in "normalize_kernel", "grad_sums_kernel", "grad_input_kernel":
        assert seen[kernel, "ACTIVATION"] == {None, "relu", "silu", "gelu"}


@on_sm_90
def test_neighbouring_threads_load_neighbouring_partial_results():
    for entry in launches_of("merge_kernel", "finish_kernel"):
        shapes = [shape for shape in entry["thread_shapes"] if len(shape) == 3]
        assert shapes and all(outputs * members >= 8 for _, outputs, members in shapes), entry


@on_sm_90
def test_no_load_of_a_row_waits_for_its_reduction():
    """But for the parameters' in a config that is `late`."""
    held = [
        entry
        for entry in launches_of("rows_forward_kernel", "rows_backward_kernel")
        if entry["options"]["BLOCK"] == 256 and entry["options"].get("dx", True)
    ]
    late = [entry for entry in held if entry["options"].get("LATE")]
    has_late_parameters = [entry for entry in late if entry["options"]["weight"] or entry["options"]["bias"]]
    held = [entry for entry in held if entry not in has_late_parameters]
    assert has_late_parameters and all(entry["loads_after_reduction"] for entry in has_late_parameters)
    assert any(entry["options"].get("dtotal") for entry in held) and any(entry["options"].get("bias") for entry in held)
    assert not [entry for entry in held if entry["loads_after_reduction"]]


@on_sm_90
def test_7x7_planes_get_wide_loads():
    packed = [entry for entry in launches("90") if entry["options"].get("PLANES") == 8]
    assert len({entry["kernel"] for entry in packed}) == 5 and all(entry["wide_loads"] for entry in packed)


@on_sm_90
def test_a_wave_follows_from_the_registers_that_the_driver_reports():
    huge = [entry for entry in launches("90") if entry["options"].get("HUGE")]
    assert len(huge) >= 5
    for entry in huge:
        assert (entry["warps"], entry["wave"]) == (4, 132 * 7)  # 72 registers a thread
        assert -entry["programs"] % entry["wave"] < entry["programs"] / 50


@on_sm_90
def test_threads_get_the_same_bits_of_every_statistic():
    """A gradient's sums are only ever multiplied and added, so their last bits may differ."""
    measuring = "rows_forward_kernel", "columns_forward_kernel", "normalize_kernel", "moments_kernel", "merge_kernel"
    assert not [entry for entry in launches_of(*measuring, "moments_backward_kernel") if entry["shuffled_products"]]


@on_sm_90
def test_no_float64_constant_has_been_rounded_to_float32():
    assert not [(entry["kernel"], found) for entry in launches("90") if (found := entry["rounded_constants"])]


@pytest.mark.parametrize(("arch", "kibibytes"), [("80", 163), ("86", 99), ("90", 227), ("gfx942", 64)])
def test_a_config_steps_down_until_the_card_can_hold_it(arch, kibibytes):
    found = json.loads(run_python(Path(__file__).parents[1] / "fit_on_gpu.py", arch, TRITON_INTERPRET="0").stdout)
    assert all(entry["shared"] <= kibibytes * 1024 for entry in found)
    assert all(entry["spills"] <= 32 for entry in found if entry["kernel"].startswith("rows_"))
    half, added, *_ = [entry for entry in found if entry["kernel"] == "rows_backward_kernel"]
    assert (half["BLOCK"], half["warps"], half["STAGES"]) == (8192, 8, 3), "this one fits on every card"
    assert (added["BLOCK"], added["STAGES"]) == (8192, 2 if arch in ("80", "86") else 3)

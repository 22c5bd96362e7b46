"""A first run on a GPU: the probe, threads that race to a build, and which card a rank touches."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from commands import needs_extra
from helpers import randn, run_python

pytest.importorskip("triton")
from fusednorm.kernels.triton import launch, native, probe


@pytest.fixture
def launchers(triton, monkeypatch):
    """Maps `directly` to a launch that takes the place of the real one."""
    replacements, bind = {}, launch.Build.bind

    def bind_or_replace(build, programs, directly, **numbers):
        return replacements.get(directly) or bind(build, programs, directly, **numbers)

    monkeypatch.setattr(launch.Build, "bind", bind_or_replace)
    monkeypatch.setattr(launch, "direct_devices", set())
    monkeypatch.setattr(probe, "direct_devices", launch.direct_devices)
    monkeypatch.setattr(probe, "_has_c_compiler", lambda: True)
    return replacements


def obstacle(is_capturing=False):
    return probe.build_obstacle(randn(1).device, is_capturing)


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's cards always take the public launch")
def test_a_direct_launch_that_computes_the_right_value_is_used(launchers):
    assert obstacle() is None and len(launch.direct_devices) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("changed", [lambda: None, lambda *_: None], ids=["raises", "computes nothing"])
def test_a_changed_launcher_gives_way_to_the_public_launch(launchers, changed, caplog):
    launchers[True] = changed
    assert obstacle() is None and not launch.direct_devices
    assert "public launch" in caplog.text


@pytest.mark.gpu
def test_a_wrong_value_from_both_launches_is_an_obstacle(launchers):
    launchers[True] = launchers[False] = lambda x, absent, y: y.fill_(1)
    assert "wrong value" in obstacle()


@pytest.mark.gpu
def test_nothing_is_read_back_while_a_graph_is_captured(launchers):
    launchers[True] = launchers[False] = lambda *_: 1 / 0
    assert obstacle(is_capturing=True) is None and not launch.direct_devices


def test_no_thread_sees_a_kernel_that_is_still_loading():
    entered, second_is_done = threading.Event(), threading.Event()

    class Compiled:
        """Like Triton's, it counts as loaded from the moment that loading starts."""

        metadata = SimpleNamespace(shared=0)

        @property
        def run(self):
            if not entered.is_set():
                entered.set()
                second_is_done.wait(0.2)
                self.n_regs, self.n_spills = 32, 0

    compiled = Compiled()
    launcher = SimpleNamespace(interpreted=False, numbers=[], function=SimpleNamespace(run=lambda *_, **__: compiled))

    def build():
        made = launch.Build(launcher, -1, 4, (torch.float32,), ())
        made.get_ready()
        return made

    with ThreadPoolExecutor(1) as other:
        first = other.submit(build)
        entered.wait()
        try:
            assert build().wave > 0
        finally:
            second_is_done.set()
        assert first.result().wave > 0


@needs_extra
@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID"])
def test_a_rank_asks_only_about_its_own_card(monkeypatch, variable):
    from fusednorm.ops import dispatch
    from fusednorm.train import command, records

    asked = []
    monkeypatch.setenv(variable, "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_name", asked.append)
    monkeypatch.setattr(dispatch, "choose", lambda device: asked.append(device) or ("triton", ""))
    command.backend_for(on_gpu=True)
    records.environment(on_gpu=True)
    assert asked == [torch.device("cuda", 2)] * 2


LOADING = """
import os, sys, torch, triton, compile_for_gpu, fusednorm
from unittest import mock
from fusednorm.kernels.triton import launch

compile_for_gpu.stub_driver("90")
fusednorm.ops.dispatch.choose = lambda device: ("triton", "")
launch.direct_devices.update([-1] if sys.argv[1] == "direct" else [])
load, launches = triton.runtime.driver.active.utils.load_binary, compile_for_gpu.StubLauncher.calls
for start in 0, 1:  # the second is misaligned, and needs another build
    x = torch.empty(9)[start:][:8]
    load.side_effect = RuntimeError("Triton Error [CUDA]: out of memory")
    try:
        fusednorm.functional.rms_norm(x, (8,))
    except torch.OutOfMemoryError as error:
        print(str(error).startswith("CUDA out of memory."), len(launches))
    load.side_effect = [load.side_effect, load.return_value] if start == 0 else None  # emptying torch's cache helps
    fusednorm.functional.rms_norm(x, (8,))
    print(launches[-1][4], len(launches))
print(os.environ["TRITON_CACHE_DIR"])
"""


@pytest.mark.parametrize("launcher", ["direct", "public"])
def test_a_full_card_and_a_cache_that_cannot_be_written_stop_no_later_launch(launcher):
    cache = os.path.join(os.devnull, "cache")
    said = run_python("-c", LOADING, launcher, TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache).stdout
    assert said.splitlines() == ["True 0", "2 1", "True 1", "2 2", cache], "2 is the handle of the loaded kernel"


@pytest.mark.gpu
def test_a_full_card_is_no_lasting_obstacle(launchers):
    launchers[True] = launchers[False] = mock.Mock(side_effect=torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        obstacle()


def test_the_kernels_of_one_call_are_compiled_side_by_side(monkeypatch):
    all_have_begun, cached = threading.Barrier(2, timeout=60), set()

    def run(*_, num_warps, **__):
        if num_warps not in cached:
            all_have_begun.wait()
            cached.add(num_warps)
        return SimpleNamespace(run=None, n_regs=255, n_spills=0, metadata=SimpleNamespace(shared=0))

    launcher = launch.Launcher(probe.probe_kernel)
    launcher.function, launcher.interpreted = SimpleNamespace(run=run), False

    @launch.building
    def waves(*sizes):
        return [launcher.build(warps, [torch.empty(0)], FACTOR=1).wave for warps in sizes]

    monkeypatch.setattr(launch.occupancy, "gpu", lambda device: launch.occupancy.H100)
    assert waves(4, 8) == [2 * 132, 132], "the waves follow from the builds' registers"


@pytest.mark.parametrize("takes_a_tuple", [False, True])
def test_the_native_launcher_gets_what_tritons_python_would_give_it(monkeypatch, takes_a_tuple):
    class Wrapper:
        global_scratch_size = profile_scratch_size = 0

        def __call__(self, x, y, z, stream, handle, metadata, launch_metadata, enter, leave, *arguments):
            self.launch(x, y, z, stream, handle, "flag", metadata, *([arguments] if takes_a_tuple else arguments))

    compiled = SimpleNamespace(run=Wrapper(), function=2, packed_metadata=(4, 1))
    compiled.run.launch = started = mock.Mock()
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda device: 9))
    monkeypatch.setattr(native.triton.runtime, "driver", driver)
    launches = native.NativeLaunches([native.NativeLaunch(native.native_launcher(compiled), 5, [1, None], (0.5,))], 0)
    x = torch.empty(8)
    assert launches([None, x]) and not launches([None, x[1:]])
    compiled.run(5, 1, 1, 9, 2, (4, 1), None, None, None, x.data_ptr(), 0, 0.5)
    ours, tritons = started.call_args_list
    assert ours == tritons
    compiled.run.global_scratch_size = 64
    assert native.native_launcher(compiled) is None

import ctypes
import gc
import itertools
import os
import sys
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FUSEDNORM_BACKEND", None)
os.environ["FUSEDNORM_RULES_DIR"] = os.devnull  # the tests count on the default launch rules
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores; tests of threading raise it again

from hypothesis import HealthCheck, settings

import fusednorm
import helpers
import interpreter
from fusednorm.ops.plans import forget_plans

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


KERNEL_TESTS = (
    "accuracy",
    "autograd",
    "channel_norms",
    "edges",
    "instance_norm",
    "moments",
    "operands",
    "range",
    "row_fusions",
    "row_norms",
)


# `make test` leaves out these files, but for the tests named after them, which keep their layer checked.
SLOW_FILES = {
    "bench": ["test_any_shape_goes_to_each_op_that_can_take_it"],
    "compare": ["test_it_measures_the_contenders_and_leaves_everything_as_it_was"],
    "default_backend": ["test_recomputing_holds_one_activation_less"],
    "distributed": [],
    "inductor": ["test_the_inlined_maths_gives_the_values_and_the_layout_of_the_kernels"],
    "kernel_cache": ["test_a_cold_compile_is_cached"],
    "liger": ["test_a_patched_norm_follows_ligers_options"],
    "load": [],
    "real_models": ["test_language_models"],
    "torch_stack": ["test_opcheck_on_every_op_as_it_is_really_called"],
    "train": ["test_enlarged_digits_and_a_card_that_waits_for_the_host"],
    "train_any_model": [],
    "train_data": ["test_a_file_as_people_save_it_gives_its_pixels"],
    "train_resume": ["test_a_finished_run_of_an_earlier_release_opens_whole"],
    "trainers": [],
    "triton_builds": [],
    "tuning": ["test_a_damaged_or_foreign_file_is_ignored_with_one_warning"],
}


# It also leaves out these tests, which are costly and have a smaller neighbour.
SLOW_TESTS = {
    "test_a_norm_is_known_by_what_it_computes_under_any_name",
    "test_a_rebuilt_output_and_a_second_run_keep_the_bits",
    "test_a_full_card_and_a_cache_that_cannot_be_written_stop_no_later_launch",
    "test_an_output_is_dropped_and_rebuilt_to_the_bit",
    "test_gradgradcheck",
    "test_more_activations_and_their_derivatives",
    "test_more_than_2_31_elements",
    "test_random_graphs_keep_their_bits",
    "test_random_norms",
    "test_random_programs",
    "test_random_programs_under_autocast",
    "test_reduce_overhead",
    "test_ten_million_values_a_channel",
    "test_the_finders_try_the_converted_model",
    "test_the_request_for_huge_pages_can_be_switched_off",
}


def _left_out(items, together):
    """Of each grid, a few tests remain in which any `together` parameters still meet in all their values."""
    grids = defaultdict(dict)
    for item in items:
        values = sorted((name, repr(value)) for name, value in item.callspec.params.items())
        grids[item.function][item] = set(itertools.combinations(values, together))
    kept = set()
    for covered in grids.values():
        missing = set().union(*covered.values())
        while missing:
            kept.add(best := max(covered, key=lambda item: len(covered[item] & missing)))
            missing -= covered[best]
    return set(items) - kept


def _is_slow(item):
    name = item.originalname
    return name in SLOW_TESTS or name not in SLOW_FILES.get(item.path.stem.removeprefix("test_"), [name])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        interpreted = [item for item in items if item.get_closest_marker("pairwise") and item.get_closest_marker("gpu")]
        dropped = _left_out(interpreted, together=2)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    # `make test` tries each value of a parameter once, and leaves the rest of a grid to the slow tests.
    grids = [item for item in items if hasattr(item, "callspec")]
    for item in {*filter(_is_slow, items), *_left_out(grids, together=1)}:
        item.add_marker(pytest.mark.slow)
    if torch.cuda.is_available():
        return
    if os.environ.get("PYTEST_XDIST_WORKER_COUNT") == "2":
        # One worker fills the cache of CPU kernels while the other interprets; else both would compile the same ones.
        first = {
            i for i in items if i.path.stem.removeprefix("test_") in KERNEL_TESTS and not i.get_closest_marker("gpu")
        }
        for item in first:
            item.add_marker(pytest.mark.xdist_group("cpu kernels"))
        items.sort(key=lambda item: (item not in first, not item.get_closest_marker("gpu")))


@pytest.fixture(autouse=True, scope="module")
def give_back_the_cards_memory():
    """Or each worker would keep the most that it has ever used."""
    yield
    if torch.cuda.is_initialized():
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def _serve(name, monkeypatch):
    if name == "triton":
        pytest.importorskip("triton")
        interpreter.prepare()
    helpers.watch_primitives(name)
    on_gpu = name == "triton" and torch.cuda.is_available()
    monkeypatch.setattr(helpers, "DEVICE", "cuda" if on_gpu else "cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with fusednorm.use_backend(name):
        yield name


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    yield from _serve(request.param, monkeypatch)


@pytest.fixture
def cpu(monkeypatch):
    yield from _serve("cpu", monkeypatch)


@pytest.fixture
def triton(monkeypatch):
    yield from _serve("triton", monkeypatch)


@pytest.fixture
def fresh_plans():
    """For tests that change what a plan is made from."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def small_triton_tiles(fresh_plans, monkeypatch):
    """Small inputs then take the paths of large ones: streamed rows, long loops and many parts."""
    plans = pytest.importorskip("fusednorm.kernels.triton.plans")
    from fusednorm.kernels.triton import cards, channel_plans, configs

    small = {configs.Key("streamed"): {"tile": 128}, configs.Key("owned"): {"tile": 128, "allowed": False}}
    for power in range(7, 16):
        small |= {configs.Key(f"rows_{way}", size=2**power): {"chunk": 64} for way in ("forward", "backward")}
    monkeypatch.setattr(cards, "on_trial", small)
    monkeypatch.setattr(configs, "FULL_CARD", 2**20)
    parts_for = plans.parts_for
    for module in plans, channel_plans:
        monkeypatch.setattr(module, "parts_for", lambda tiling, wave, *_: parts_for(tiling, 3 * tiling.columns))


@pytest.fixture
def lone_rank(monkeypatch):
    """A process group of one, over which a SyncBatchNorm makes its collectives all the same."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group(
        "nccl" if helpers.DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    monkeypatch.setattr("fusednorm.ops.distributed.ranks_to_sync", lambda group: f"{dist.group.WORLD.group_name}/1")
    yield
    dist.destroy_process_group()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def teams(monkeypatch):
    """For each job that went to OpenMP, how many threads came to look for work, up to the four that visit a share."""
    from fusednorm.kernels.cpu import launch, team

    visitors, parallel = [], launch._parallel

    def counted(function, job, threads, flags):
        parallel(function, job, threads, flags)
        # Each visitor's last claim of the first share finds it used up.
        visitors.append(ctypes.c_int64.from_address(int.from_bytes(job[:8], sys.byteorder)).value - team.CHUNKS)

    monkeypatch.setattr(launch, "_parallel", counted)
    return visitors

import pytest
import torch

pytest.importorskip("triton")
from fusednorm.kernels.contracts import RowNorm
from fusednorm.kernels.layout import ChannelView, row_view
from fusednorm.kernels.triton import channel_plans, occupancy, plans, row_plans
from fusednorm.kernels.triton.cards import Card

H100 = Card(132, {})
RESNET_50 = [(64, 112), (64, 56), (256, 56), (128, 28), (512, 28), (256, 14), (1024, 14), (512, 7), (2048, 7)]


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    monkeypatch.setattr(occupancy, "gpu", lambda device: occupancy.H100)


def rows_of(rows, width):
    return row_view((rows, width), 1, [], [(width, 1)] * 4)


def images(batch, channels, side, interleaved):
    return ChannelView(1, batch * side**2, channels, 1) if interleaved else ChannelView(1, batch, channels, side**2)


def planner_of(view, norm=""):
    return channel_plans.planner_for(view, torch.bfloat16, H100, norm)


def tiling_of(view):
    return planner_of(view).owned() or planner_of(view).streamed()


def row_tiling(way, view):
    key = row_plans.key_for(
        f"rows_{way}", RowNorm("layer_norm", (view.width,), 1e-5), torch.bfloat16, False, view.width
    )
    return getattr(row_plans, f"{way}_tiling")(view, H100.config(key))


def builds(planner):
    return len({(str(planner(n).constants), planner(n).warps) for n in range(2, 1002)})


def test_batch_size_is_in_no_constant_of_a_row_kernel():
    assert builds(lambda n: row_tiling("forward", rows_of(n, 768))) == 1
    assert builds(lambda n: row_tiling("backward", rows_of(n, 768))) == 1


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("channels", "side"), RESNET_50)
def test_a_thousand_batch_sizes_share_a_few_channel_kernels(channels, side, interleaved):
    assert builds(lambda n: tiling_of(images(n, channels, side, interleaved))) <= 4


@pytest.mark.parametrize("batch", [32, 256])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("channels", "side"), RESNET_50)
def test_resnet_50_leaves_few_multiprocessors_idle(channels, side, interleaved, batch):
    view = images(batch, channels, side, interleaved)
    tiling = tiling_of(view)
    wave = occupancy.wave(-1, tiling.warps, 128, 0)
    parts = 1 if planner_of(view).owned() else planner_of(view).split(tiling, wave)[0]
    assert parts * tiling.columns >= 0.9 * 132


def test_few_positions_of_many_channels_still_fill_the_card():
    assert planner_of(ChannelView(32, 768, 49, 1), "column").whole_columns().columns >= 0.95 * 132


@pytest.mark.parametrize(
    ("warps", "registers", "shared", "programs"),
    [(4, 32, 0, 16), (4, 64, 0, 8), (4, 65, 0, 7), (4, 96, 0, 5), (8, 96, 0, 2), (16, 128, 0, 1), (4, 32, 100_000, 2)],
)
def test_programs_that_an_h100s_multiprocessor_holds(warps, registers, shared, programs):
    assert occupancy.wave(-1, warps, registers, shared) == 132 * programs


@pytest.mark.parametrize("registers", [56, 64, 72, 96, 128])
@pytest.mark.parametrize(("channels", "side"), [(64, 112), (256, 56), (512, 28), (1024, 14), (2048, 7)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_resnet_50s_launches_come_to_whole_waves(registers, channels, side, interleaved):
    view = images(256, channels, side, interleaved)
    tiling = planner_of(view).streamed()
    wave = occupancy.wave(-1, tiling.warps, registers, 0)
    parts, span = planner_of(view).split(tiling, wave)
    length = view.outer if tiling.constants["INTERLEAVED"] else view.outer * view.inner
    assert (parts - 1) * span < length <= parts * span and span <= plans.MOST_STEPS * tiling.constants["BLOCK_R"]
    waves = parts * tiling.columns / wave
    assert 0.8 < waves <= 1 or waves / plans.cdiv(parts * tiling.columns, wave) > 0.9, "the last wave is mostly idle"


@pytest.mark.parametrize("width", [256, 4096, 16384, 2**20])
def test_the_sums_for_weight_and_bias_stay_small_and_leave_no_multiprocessor_idle(width):
    view = rows_of(2**26 // width, width)
    tiling = row_tiling("backward", view)
    parts = row_plans.most_summing_parts(view, tiling, 132)
    assert 2 * 4 * parts * width < 2 * 2**26 / 10 and parts * tiling.columns >= 2 * 132


@pytest.mark.parametrize(
    ("view", "timed_best"),
    [
        (images(32, 64, 56, False), "streamed"),
        (images(128, 24, 56, False), "streamed"),
        (images(256, 512, 7, False), "streamed, packed"),
        (images(32, 512, 7, False), "owned"),
        (images(32, 1024, 14, False), "owned"),
        (images(32, 1024, 14, True), "streamed"),
        (ChannelView(64, 256, 1280, 1, 40), "streamed"),
        (ChannelView(64, 64, 512, 1, 16), "owned"),
        (ChannelView(32, 1, 320, 4096, 10), "streamed"),
        (ChannelView(32, 1, 640, 1024, 20), "owned"),
        (ChannelView(16, 1, 256, 4096), "owned"),
    ],
)
def test_channels_take_the_arrangement_that_an_h100_timed_best(view, timed_best):
    constants = tiling_of(view).constants
    assert {1: "owned", 3: "streamed"}[constants["STAGES"]] + ", packed" * bool(constants["PLANES"]) == timed_best
    assert view.pool == 1 or constants["BLOCK_C"] * constants["BLOCK_R"] <= 2048


def test_ada_ln_needs_no_division_to_find_a_row():
    view = row_view((4, 256, 1152), 1, [0], [(256 * 1152, 1152, 1)] * 4)
    for way in "forward", "backward":
        assert row_tiling(way, view).constants["GROUPED"] and not row_tiling(way, view).constants["STRIDED"]


def test_many_small_groups_leave_no_tile_mostly_empty():
    assert row_tiling("forward", row_view((4096, 2, 64), 1, [0], [(128, 64, 1)] * 4)).constants["ROWS"] == 1

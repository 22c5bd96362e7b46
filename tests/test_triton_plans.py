import pytest

pytest.importorskip("triton")
from fusednorm.kernels.layout import ChannelView, row_view
from fusednorm.kernels.triton import occupancy, plans


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    monkeypatch.setattr(occupancy, "gpu", lambda device: occupancy.H100)


def rows_of(rows, width):
    return row_view((rows, width), 1, [], [(width, 1)] * 4)


def test_batch_size_is_in_no_constant():
    for planner in (
        lambda n: plans.rows_forward_tiling(rows_of(n, 768), False),
        lambda n: plans.rows_backward_tiling(rows_of(n, 768), False),
        lambda n: plans.channel_tiling(ChannelView(1, n, 64, 49)),
        lambda n: plans.channel_tiling(ChannelView(1, n, 64, 1)),
        lambda n: plans.channel_tiling(ChannelView(n, 1, 64, 256, 2)),
        lambda n: plans.channel_tiling(ChannelView(1, 1, n, 768)),
    ):
        assert len({(str(planner(n).constants), planner(n).warps) for n in range(2, 1002)}) == 1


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
    view = ChannelView(1, 256 * side**2, channels, 1) if interleaved else ChannelView(1, 256, channels, side**2)
    tiling = plans.channel_tiling(view)
    wave = occupancy.wave(-1, tiling.warps, registers, 0)
    parts, span = plans.channel_split(tiling, wave, 132)
    steps = span // tiling.constants["BLOCK_R"]
    assert (parts - 1) * steps < tiling.steps <= parts * steps and steps <= plans.MOST_STEPS
    waves = parts * tiling.columns / wave
    assert 0.8 < waves <= 1 or waves / plans.cdiv(parts * tiling.columns, wave) > 0.9, "the last wave is mostly idle"

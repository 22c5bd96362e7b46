"""The channel norms' forward: which kernels each primitive runs, and on what."""

from fusednorm.kernels.contracts import ChannelNorm, ChannelOperands, ChannelResults, RebuildOperands, Reported
from fusednorm.kernels.description import Buffer, Launch, Launches, new_checksum
from fusednorm.kernels.layout import ChannelView
from fusednorm.kernels.triton.cards import card_of
from fusednorm.kernels.triton.channel_plans import ChannelPlanner, planner_for
from fusednorm.kernels.triton.channels import normalize_kernel, rebuild_kernel
from fusednorm.kernels.triton.launch import Launcher, building
from fusednorm.kernels.triton.moment_launches import streamed_moments
from fusednorm.kernels.triton.sweeps import norm_arguments, sweep

_normalize, _rebuild = Launcher(normalize_kernel), Launcher(rebuild_kernel)


def _by_the_stats(
    norm: ChannelNorm, planner: ChannelPlanner, given: ChannelOperands, results: ChannelResults
) -> Launch:
    tensors = (*ChannelOperands(given.x, given.residual, given.weight, given.bias), *results)
    arguments = norm_arguments(norm) | {"SOURCE": "stats", "COUNTS": False}
    return sweep(_normalize, planner, planner.streamed(), tensors, splits=True, **arguments).launch


@building
def channels_forward(norm: ChannelNorm, view: ChannelView, given: ChannelOperands, results: ChannelResults) -> Launches:
    planner, tensors, arguments = (
        planner_for(view, given.x.dtype, card_of(given.x)),
        (*given, *results),
        norm_arguments(norm),
    )
    if not norm.from_input:
        return [
            sweep(_normalize, planner, planner.streamed(), tensors, splits=True, SOURCE="running", **arguments).launch
        ]
    if tiling := planner.owned():
        return [sweep(_normalize, planner, tiling, tensors, splits=False, SOURCE="x", **arguments).launch]
    reported = Reported(batches=given.batches, mean=given.running_mean, spread=given.running_var, stats=results.stats)
    measuring = streamed_moments(norm.report, planner, planner.streamed(), given.x, reported)
    return [*measuring, _by_the_stats(norm, planner, given, results)]


@building
def channels_normalize(
    norm: ChannelNorm, view: ChannelView, given: ChannelOperands, results: ChannelResults
) -> Launches:
    return [_by_the_stats(norm, planner_for(view, given.x.dtype, card_of(given.x)), given, results)]


@building
def channels_rebuild(
    norm: ChannelNorm, view: ChannelView, given: RebuildOperands, y: Buffer, stepwise: bool
) -> Launches:
    planner, checksum = planner_for(view, given.x.dtype, card_of(y)), new_checksum(y.device)
    tiling, arguments = planner.streamed(), norm_arguments(norm)
    launch, parts = sweep(_rebuild, planner, tiling, (*given, y, checksum), splits=True, STEPWISE=stepwise, **arguments)
    checksum.reserve(parts * tiling.columns)
    return [launch]

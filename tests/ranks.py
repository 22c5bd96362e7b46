"""Checks that run in every rank of a real process group, each against one process on the whole batch."""

import contextlib
import copy
import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import SkipTest, mock

import torch
import torch.distributed as dist
from torch import nn

import fusednorm
import helpers
import interpreter
from fusing import fused, logged
from helpers import BF16, F64, assert_near, channels_last, on_kernels, primitive_calls, randn

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def mine(whole, sizes):
    return whole.split(sizes)[dist.get_rank()]


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


def gathers_crash():
    """DTensor's gather reads device memory from the host on gloo, also with no fusednorm."""
    return helpers.DEVICE == "cuda" and dist.get_backend() == "gloo"


def whole_of(sharded):
    if not gathers_crash():
        return sharded.full_tensor()
    dist.all_gather_object(shards := [None, None], sharded.to_local().cpu())
    return torch.cat(shards)


def assert_synchronised(
    sizes, offset=0.0, activation=None, arrange=torch.clone, wrap=lambda m: m, momentum=0.1, one_path=True
):
    ours = fusednorm.NormActivation(fusednorm.SyncBatchNorm(6, momentum=momentum), activation).to(helpers.DEVICE)
    whole = fusednorm.NormActivation(nn.BatchNorm2d(6, momentum=momentum), activation).to(helpers.DEVICE, F64)
    shape = (sum(sizes), 6, 3, 5)
    x, residual, dy = randn(*shape, offset=offset), randn(*shape, seed=1), randn(*shape, seed=2)
    local = [arrange(mine(t, sizes)).requires_grad_() for t in (x, residual)]
    doubles = [t.double().requires_grad_() for t in (x, residual)]
    y, want = wrap(ours)(*local), whole(*doubles)
    y.backward(mine(dy, sizes))
    want.backward(dy.double())
    for got, exact in zip([y, *(t.grad for t in local)], [want, *(t.grad for t in doubles)], strict=True):
        assert_near(got, mine(exact, sizes))
    for got, exact in zip(ours.parameters(), whole.parameters(), strict=True):
        assert_near(summed(got.grad), exact.grad)
    for got, exact in zip(ours.buffers(), whole.buffers(), strict=True):
        assert_near(got, exact, 2e-6)
        assert not one_path or torch.equal(summed(got), 2 * got), "ranks on one path must agree to the bit"


@check
def uneven_and_empty_batches_at_any_offset():
    for sizes in [3, 3], [1, 6], [0, 4], [4, 0]:
        with on_kernels("merge", "channel_sums", "channel_dx"):
            assert_synchronised(sizes, 1e6, momentum=None)
            assert_synchronised(sizes, 0, "relu", channels_last)


@check
def one_value_on_each_rank_and_none_anywhere():
    norm = fusednorm.SyncBatchNorm(2, momentum=1.0, device=helpers.DEVICE)
    norm(randn(0, 2).requires_grad_()).sum().backward()
    assert norm.running_var.tolist() == [1, 1] and norm.weight.grad.tolist() == [0, 0]
    norm(torch.full((1, 2), 4.0 * dist.get_rank(), device=helpers.DEVICE))
    assert norm.running_mean.tolist() == [2, 2] and norm.running_var.tolist() == [8, 8]


@check
def one_collective_each_way_and_none_in_eval():
    norm, x = fusednorm.SyncBatchNorm(6, device=helpers.DEVICE), randn(3, 6).requires_grad_()
    for training in True, False:
        with torch.profiler.profile() as profile:
            norm.train(training)(x).sum().backward()
        collectives = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        assert len(collectives) == 2 * training, collectives


@check
def own_process_group():
    groups = [dist.new_group([rank]) for rank in range(2)]
    x = randn(5, 3, seed=dist.get_rank())
    y = fusednorm.SyncBatchNorm(3, process_group=groups[dist.get_rank()], device=x.device)(x)
    assert_near(y, helpers.exact_channel_norm(x.double()))


@check
def compiles_without_a_graph_break():
    for sizes in [2, 5], [0, 3]:
        with on_kernels("merge", "channel_sums", "channel_dx"):
            assert_synchronised(sizes, 1e6, "silu", wrap=lambda module: torch.compile(module, fullgraph=True))


@check
def reference_back_end_and_second_derivatives():
    with fusednorm.use_backend("reference"):
        assert_synchronised([0, 4], 1e6, "gelu")
    x, results = randn(7, 3, dtype=F64), []
    for norm, part in (fusednorm.SyncBatchNorm(3), mine(x, [2, 5])), (nn.BatchNorm1d(3), x):
        leaf = part.clone().requires_grad_()
        (dx,) = torch.autograd.grad(norm.to(x)(leaf).sin().sum(), leaf, create_graph=True)
        results += torch.autograd.grad(dx.square().sum(), leaf)
    assert_near(results[0], mine(results[1], [2, 5]), 1e-10)


class Foreign(torch.Tensor):
    """With a `__torch_function__` of its own, it is left to torch."""

    __torch_function__ = classmethod(torch.Tensor.__torch_function__.__func__)


@contextlib.contextmanager
def on_path(name):
    """Gives what wraps a module, and what wraps its input."""
    with fusednorm.use_backend(name) if name in ("torch", "reference") else contextlib.nullcontext():
        wrap = (lambda module: torch.compile(module, fullgraph=True)) if name == "compiled" else (lambda module: module)
        yield wrap, (lambda x: x.clone().as_subclass(Foreign).detach()) if name == "subclass" else torch.clone


@check
def a_rank_on_any_path_meets_one_on_the_kernels():
    for name in "torch", "reference", "subclass", "compiled":
        for sizes in [2, 5], [4, 0]:
            torch.compiler.reset()
            with on_path(name if dist.get_rank() else "kernels") as (wrap, arrange), primitive_calls() as calls:
                assert_synchronised(sizes, 1e6, "silu", arrange, wrap, one_path=False)
            assert bool(calls) == (dist.get_rank() == 0 or name == "compiled")


@check
def second_derivatives_with_the_ranks_on_different_paths():
    x, dy, results = randn(7, 3, dtype=F64), randn(7, 3, seed=1, dtype=F64), []
    for norm, rows in (fusednorm.SyncBatchNorm(3), lambda t: mine(t, [2, 5])), (nn.BatchNorm1d(3), lambda t: t):
        leaf = rows(x).clone().requires_grad_()
        with on_path("torch" if dist.get_rank() else "kernels"):
            y = fusednorm.NormActivation(norm.to(x), "silu")(leaf)
        (dx,) = torch.autograd.grad(y, leaf, rows(dy), create_graph=True)
        results += torch.autograd.grad(dx.square().sum(), leaf)
    assert_near(results[0], mine(results[1], [2, 5]), 1e-10)


@check
def a_rank_whose_output_gets_no_gradient_still_adds_its_sums():
    class Unused(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, dy: None if dist.get_rank() else dy)

    x, dy = randn(6, 3), randn(6, 3, seed=1)
    leaf, whole = mine(x, 3).requires_grad_(), x.double().requires_grad_()
    Unused.apply(fusednorm.SyncBatchNorm(3, device=x.device)(leaf)).backward(mine(dy, 3))
    helpers.exact_channel_norm(whole)[:3].backward(dy[:3].double())
    assert_near(leaf.grad, mine(whole.grad, 3))


@check
def compiled_branches_keep_their_order_whatever_each_ranks_sizes():
    """The two norms have one width, so a swap of their collectives would go unnoticed by the process group."""
    torch.compiler.reset()
    sizes, weights = ([256, 8], [8, 256]), [randn(8, 8, seed=seed) for seed in (3, 4)]

    def branches(norms, *inputs):
        return sum((norm(x @ w) @ w).sin().sum() for norm, x, w in zip(norms, inputs, weights, strict=True))

    wholes = [randn(264, 8, seed=seed, offset=seed).requires_grad_() for seed in (1, 2)]
    leaves = [mine(x.detach(), split).requires_grad_() for x, split in zip(wholes, sizes, strict=True)]
    ours = [fusednorm.SyncBatchNorm(8, device=helpers.DEVICE) for _ in wholes]
    with on_kernels("channel_dx"):
        torch.compile(branches, fullgraph=True, dynamic=False)(ours, *leaves).backward()
    branches([nn.BatchNorm1d(8, device=helpers.DEVICE) for _ in wholes], *wholes).backward()
    for leaf, whole, split in zip(leaves, wholes, sizes, strict=True):
        assert_near(leaf.grad, mine(whole.grad, split), 1e-4)


@check
def ddp_made_before_convert():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.LayerNorm(6)).to(helpers.DEVICE)
    synchronised = fusednorm.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    model, x = fusednorm.convert(nn.parallel.DistributedDataParallel(synchronised)), randn(8, 5)
    with on_kernels("rows_backward", "channel_dx"):
        model(mine(x, 4)).sin().mean().backward()
    whole(x).sin().mean().backward()
    for got, want in zip(model.parameters(), whole.parameters(), strict=True):
        assert_near(got.grad, want.grad, 1e-4)


@check
def fsdp2_with_bfloat16_parameters():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(5, 6, bias=False), nn.SyncBatchNorm(6), nn.LayerNorm(6)).to(helpers.DEVICE)
    mesh, policy = dist.init_device_mesh(helpers.DEVICE, (2,)), MixedPrecisionPolicy(BF16, torch.float32)
    model, x, dy = fully_shard(copy.deepcopy(whole), mesh=mesh, mp_policy=policy), randn(16, 5), randn(16, 6, seed=1)
    with on_kernels("rows_backward", "channel_dx"):
        y = fusednorm.convert(model)(mine(x, 8))
        (y * mine(dy, 8)).mean().backward()
    whole[1].__class__ = nn.BatchNorm1d
    (whole(x) * dy).mean().backward()
    assert y.dtype == BF16 and model[1].running_var.dtype == torch.float32
    assert_near(model[1].running_var, whole[1].running_var, 1e-2)
    for got, want in zip(model.parameters(), whole.parameters(), strict=True):
        assert_near(whole_of(got.grad), want.grad, 5e-2)


class Block(nn.Sequential):
    def forward(self, x):
        """Under DDP and FSDP2, Dynamo starts no graph in a forward of torch.nn's own."""
        for layer in self:
            x = layer(x)
        return x


class Net(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


def small_model():
    torch.manual_seed(0)
    layers = [nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.SiLU(), nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()]
    return Net(Block(*layers), nn.Sequential(nn.Linear(6, 4), nn.RMSNorm(4))).to(helpers.DEVICE)


@check
def fusing_and_recomputing_under_ddp_repeat_no_collective():
    torch.compiler.reset()
    whole, x = small_model(), randn(8, 5)
    model = fusednorm.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    compiled = fused(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4))
    small_buckets = mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 16)  # Dynamo cuts its graph at each
    with small_buckets, logged() as said, primitive_calls() as calls, fusednorm.recompute_norms():
        compiled(mine(x, 4)).sin().mean().backward()
    assert list(said["fused"]) == ["silu(batch_norm(x))", "gelu(layer_norm(x) * weight + bias)", "rms_norm(x) * weight"]
    assert (calls.count("merge"), calls.count("channels_rebuild"), calls.count("rows_rebuild")) == (1, 1, 1)
    whole(x).sin().mean().backward()
    for got, want in zip(model.parameters(), whole.parameters(), strict=True):
        assert_near(got.grad, want.grad, 1e-4)
    assert_near(model[0][1].running_var, whole[0][1].running_var, 1e-5)


@check
def fusing_and_recomputing_under_fsdp2():
    from torch.distributed.fsdp import fully_shard

    torch.compiler.reset()
    whole, x, mesh = small_model().eval(), randn(512, 5), dist.init_device_mesh(helpers.DEVICE, (2,))
    model = copy.deepcopy(whole)
    for unit in model[0], model:
        fully_shard(unit, mesh=mesh)
    with logged() as said, primitive_calls() as calls, fusednorm.recompute_norms():
        fused(model)(mine(x, 256)).sin().mean().backward()
    assert said["fused"].total() == 3 and (calls.count("channels_rebuild"), calls.count("rows_rebuild")) == (1, 1)
    whole(x).sin().mean().backward()
    for got, want in zip(model.parameters(), whole.parameters(), strict=True):
        assert_near(whole_of(got.grad), want.grad, 1e-4)


@check
def one_call_recomputes_under_ddp_and_fsdp2():
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        mesh = dist.init_device_mesh(helpers.DEVICE, (2,))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for wrap in nn.parallel.DistributedDataParallel, sharded:
        results = []
        for recompute in False, True:
            model = fusednorm.convert(small_model(), recompute=recompute)
            model = wrap(fusednorm.SyncBatchNorm.convert_sync_batchnorm(model))
            with primitive_calls() as calls:
                model(mine(randn(512, 5), 256)).sin().mean().backward()
            results.append([*(parameter.grad for parameter in model.parameters()), *model.buffers()])
            assert calls.count("merge") == 1 and ("rows_rebuild" in calls) == recompute
            assert ("channels_rebuild" in calls) == recompute
        assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@check
def sequence_parallel_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

    mesh = dist.init_device_mesh(helpers.DEVICE, (2,))
    for name, dim in ("LayerNorm", 1), ("RMSNorm", 1), ("LayerNorm", 2):
        whole, x, dy = getattr(nn, name)(6, 1e-5, device=helpers.DEVICE), randn(2, 7, 6), randn(2, 7, 6, seed=1)
        norm = parallelize_module(fusednorm.convert(copy.deepcopy(whole)), mesh, SequenceParallel(sequence_dim=dim))
        shard, dy_shard = (distribute_tensor(t, mesh, [Shard(dim)]) for t in (x, dy))
        with torch.profiler.profile() as profile, on_kernels("rows_forward", "rows_backward"):
            y = norm(shard.requires_grad_())
            # Not backward(): torch 2.11 itself gathers to accumulate into an unevenly sharded leaf.
            dx, dweight = torch.autograd.grad(y, (shard, norm.weight), dy_shard)
        communicates = any("c10d" in event.name for event in profile.events())
        assert communicates == (dim == 2), "only a sharded normalised dimension is gathered"
        want = whole(x.requires_grad_())
        want.backward(dy)
        for got, exact in (y, want), (dx, x.grad), (dweight, whole.weight.grad):
            assert_near(got.full_tensor(), exact)


@check
def dtensor_input_with_plain_parameters():
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.experimental import implicit_replication

    x, mesh = randn(4, 6), dist.init_device_mesh(helpers.DEVICE, (2,))
    for norm in nn.LayerNorm(6, device=x.device), nn.RMSNorm(6, device=x.device):
        want = norm(x)
        with implicit_replication():
            assert_near(fusednorm.convert(norm)(distribute_tensor(x, mesh, [Shard(0)])).full_tensor(), want)


@check
def timms_batch_norm_act_is_synchronised_and_fused():
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    x = randn(7, 3, 2, 2, offset=1)
    ours = fusednorm.SyncBatchNorm.convert_sync_batchnorm
    for synchronise in (
        ours,
        lambda m: ours(fusednorm.convert(m)),
        lambda m: fusednorm.convert(convert_sync_batchnorm(m)),
    ):
        whole = BatchNormAct2d(3, act_layer=nn.SiLU).to(x.device)
        norm = synchronise(copy.deepcopy(whole))
        for sizes in [2, 5], [0, 7]:
            with on_kernels("merge"):
                y = norm(mine(x, sizes))
            assert_near(y, mine(whole(x), sizes))
            assert_near(norm.running_var, whole.running_var)
        with torch.profiler.profile() as profile:
            norm(mine(x, [0, 7]))
        assert not any("silu" in event.name for event in profile.events())


@check
def huge_values_and_a_rank_with_none():
    norm, x = fusednorm.SyncBatchNorm(2, device=helpers.DEVICE), randn(6, 2, scale=1e24)
    for sizes in [1, 5], [0, 6]:
        assert_near(norm(mine(x, sizes)), mine(helpers.exact_channel_norm(x.double()), sizes))


@check
def lightnings_sync_batchnorm_stays_on_the_kernels():
    if helpers.DEVICE != "cpu":
        raise SkipTest("its trainer runs on a CPU")
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from fusednorm.lightning import ConvertNorms, FusedLayerSync
    from lit import Late, batches, trainer

    rank, ours, whole = dist.get_rank(), Late(), Late().built()
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2}
    options = {"strategy": "ddp", "plugins": [TorchElasticEnvironment()], "use_distributed_sampler": False}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}), on_kernels("merge"):
        trainer(ConvertNorms(), devices=2, sync_batchnorm=True, **options).fit(ours, batches(slice(rank, None, 2)))
    optimizer = whole.configure_optimizers()
    for batch in batches():
        optimizer.zero_grad()
        whole.training_step(batch, 0).backward()
        optimizer.step()
    for got, want in zip(ours.state_dict().values(), whole.state_dict().values(), strict=True):
        assert_near(got.float(), want, 1e-4)
    assert type(ours.net[1]) is fusednorm.BatchNorm1d, "after fit, it is no longer synchronised"
    kept = FusedLayerSync(ConvertNorms(exclude=nn.BatchNorm1d)._convert).apply(whole)
    assert (type(kept.net[1]), type(kept.net[3])) == (nn.SyncBatchNorm, fusednorm.LayerNorm)


def run_rank(rank, backend, folder):
    torch.set_num_threads(1)
    use_nccl = backend == "triton" and torch.cuda.device_count() >= 2
    if backend == "triton" and torch.cuda.is_available():
        helpers.DEVICE = "cuda"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = f"file://{folder}/store"
    dist.init_process_group("nccl" if use_nccl else "gloo", store, timedelta(seconds=240), 2, rank)
    if backend == "triton":
        interpreter.prepare()
    helpers.watch_primitives(backend)
    outcomes = {}
    for name, function in CHECKS.items():
        try:
            if "dtensor" in name and gathers_crash():
                raise SkipTest("DTensor cannot gather a GPU's tensors over gloo")
            with fusednorm.use_backend(backend):
                function()
            outcomes[name] = "passed"
        except SkipTest as reason:
            outcomes[name] = f"skipped: {reason}"
        except Exception:
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, tuple(sys.argv[1:]), 2)

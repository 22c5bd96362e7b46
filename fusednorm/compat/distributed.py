"""Process groups and their collectives."""

import functools
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import batchnorm

from fusednorm.compat.dynamo import constant_under_compile
from fusednorm.compat.names import Feature, private

# The groups that have been synchronised over, by name.
known_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()
process_group = private("torch.distributed.distributed_c10d._resolve_process_group", known_groups.__getitem__)
FUNCTIONAL_COLLECTIVES = Feature(
    "fusednorm's SyncBatchNorm takes collectives that a compiler cannot trace",
    *(f"torch:ops._c10d_functional.{name}" for name in ("all_gather_into_tensor", "all_reduce", "wait_tensor")),
)


@constant_under_compile
def _has_functional_collectives() -> bool:
    return FUNCTIONAL_COLLECTIVES.is_available()


@constant_under_compile
def _has_gloo_for_cuda(group: str) -> bool:
    return "cuda:gloo" in dist.get_backend_config(process_group(group))


def all_gathered(tensor: Tensor, size: int, group: str) -> Tensor:
    """By a functional collective, since those are the only ones whose order a compiler keeps."""
    if tensor.is_cuda and _has_gloo_for_cuda(group):
        # gloo's functional gather would read device memory from the host. Its other collectives go by the host too.
        return all_gathered(tensor.cpu(), size, group).to(tensor.device)
    if not _has_functional_collectives():
        gathered = tensor.new_empty(size * len(tensor), *tensor.shape[1:])
        dist.all_gather_into_tensor(gathered, tensor, process_group(group))
        return gathered
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, size, group))


def all_reduced(tensor: Tensor, group: str) -> Tensor:
    if not _has_functional_collectives():
        dist.all_reduce(total := tensor.clone(), group=process_group(group))
        return total
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group))


def is_synchronised(module: nn.Module) -> bool:
    """Whether its batch statistics are those of a process group."""
    return isinstance(module, batchnorm.SyncBatchNorm) or hasattr(module, "_synchronised_over")


def group_of(module: Any) -> Any:
    return module.process_group if isinstance(module, batchnorm.SyncBatchNorm) else module._synchronised_over


def awaited(tensor: Any) -> Tensor:
    """The plain tensor behind the result of an asynchronous collective."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


@functools.cache
def let_ddp_accept(kind: type) -> None:
    """DistributedDataParallel refuses any SyncBatchNorm on a CPU, since torch's own cannot run there."""
    ddp: Any = nn.parallel.DistributedDataParallel
    if (refuse := getattr(ddp, "_passing_sync_batchnorm_handle", None)) is None:
        return

    @functools.wraps(refuse)
    def refuse_the_others(self: Any, module: nn.Module) -> None:
        refuse(self, SimpleNamespace(modules=lambda: (m for m in module.modules() if not isinstance(m, kind))))

    ddp._passing_sync_batchnorm_handle = refuse_the_others

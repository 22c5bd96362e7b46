"""Process groups and their collectives."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm

from fusednorm.compat.names import private

process_group = private("torch.distributed.distributed_c10d._resolve_process_group")


def all_gathered(tensor: Tensor, size: int, group: str) -> Tensor:
    """By a functional collective, since those are the only ones whose order a compiler keeps."""
    collectives = torch.ops._c10d_functional
    if tensor.is_cuda and "nccl" not in torch.distributed.get_backend(process_group(group)):
        # The other form takes gloo's coalesced gather, which reads device memory from the host.
        out = tensor.new_empty(size * len(tensor), *tensor.shape[1:])
        return collectives.wait_tensor(collectives.all_gather_into_tensor_out(tensor, size, group, out=out))
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, size, group))


def all_reduced(tensor: Tensor, group: str) -> Tensor:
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

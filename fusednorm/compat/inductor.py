"""Inductor as a way to torch's CUDA-graph trees. It takes seconds to import, so nothing here does that early."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from fusednorm.compat.names import Feature, find

_SETTINGS = {
    "triton.cudagraphs": True,
    "compile_threads": 1,  # there is no code to compile, so a pool of processes would start for nothing
    "layout_optimization": False,  # the code has chosen its layouts
    "selective_decompose": False,  # which would trace the graph again, and lose its marks for recomputing
    # Of the passes after autograd, only the one that lets an op update a buffer in place is wanted.
    "use_post_grad_passes": True,
    "pattern_matcher": False,
    "reorder_for_locality": False,
}
CUDA_GRAPHS = Feature(
    "fusednorm's compiler replays no CUDA graph",
    "torch._inductor.lite_mode_options",
    "torch._inductor.compile_fx.compile_fx",
    "torch._inductor.cudagraph_trees.get_manager",
    "torch._inductor.cudagraph_trees.reset_cudagraph_trees",
    *(f"torch._inductor.config.{name}" for name in _SETTINGS),
)


def compiled_to_cuda_graphs(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    settings = find("torch._inductor.lite_mode_options") | _SETTINGS
    return find("torch._inductor.compile_fx.compile_fx")(
        module, example_inputs, config_patches=settings, decompositions={}
    )


@contextmanager
def temporary_cuda_graphs() -> Iterator[None]:
    """torch keeps their pool of memory for good. This frees it after the block, unless the program has graphs too."""
    manager_of = find("torch._inductor.cudagraph_trees.get_manager") if CUDA_GRAPHS.is_available() else None
    are_all_new = manager_of and not any(manager_of(index, False) for index in range(torch.cuda.device_count()))
    try:
        yield
    finally:
        if are_all_new:
            find("torch._inductor.cudagraph_trees.reset_cudagraph_trees")()


def written_with(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Has the kernel that Inductor generates for a traced tensor write it with these strides."""
    force = find("torch._inductor.inductor_prims.force_stride_order")
    are_known = all(type(stride) is int for stride in strides)  # torch 2.11 cannot sort symbols
    return force(tensor, strides) if force is not None and are_known else tensor

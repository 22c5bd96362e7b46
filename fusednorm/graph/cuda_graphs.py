"""`mode="reduce-overhead"`: torch's CUDA-graph trees replay the fused graph, so that the host launches nothing itself.

Inductor's lite mode leads to those trees without generating code: each operator stays torch's own kernel. Inductor also
knows which inputs are static, and when a graph cannot be captured.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusednorm import compat
from fusednorm.graph.for_compilers import mark_for_the_compiler, own_calls
from fusednorm.graph.from_fx import fake_of
from fusednorm.graph.fusing import Outcome

MODES = ("reduce-overhead", "max-autotune")  # those in which Inductor uses CUDA graphs


def can_replay(module: fx.GraphModule) -> bool:
    is_on_a_gpu = any(fake.is_cuda for node in module.graph.nodes for fake in compat.tensors_in(fake_of(node)))
    return is_on_a_gpu and compat.CUDA_GRAPHS.is_available()


def replayed(module: fx.GraphModule, example_inputs: Sequence[Any], outcome: Outcome) -> Callable[..., Any]:
    for call in own_calls(module):
        call.update_kwarg("generates_code", False)
    mark_for_the_compiler(module, outcome)
    return compat.compiled_to_cuda_graphs(module, example_inputs)

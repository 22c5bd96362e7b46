"""The allow list: those of autograd's nodes that recomputing may read or change. It only walks past any other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointFunction

from fusednorm import compat
from fusednorm.ops.channel_autograd import ChannelNormFunction

Edge = tuple[Any, int]  # an autograd node, and which of its results

_TORCH_NORMS = "CudnnBatchNorm MiopenBatchNorm NativeBatchNorm NativeGroupNorm NativeLayerNorm FusedRmsNorm"
# For each name of a saved tensor that may be dropped, the nodes that save one under that name.
_SAVERS = {
    "input": f"Convolution {_TORCH_NORMS}",
    "self": """
        Mm Bmm Mul Div Pow Sin Cos Abs Var Std VarMean LinalgVectorNorm Gather
        Gelu Silu Mish Hardswish Hardsigmoid Hardtanh LeakyRelu Elu Softplus PreluKernel Glu
        AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AdaptiveMaxPool3D
        MaxPool2DWithIndices MaxPool3DWithIndices
        ReflectionPad1D ReflectionPad2D ReflectionPad3D ReplicationPad1D ReplicationPad2D ReplicationPad3D
    """,
    "other": "Mul Div",
    "mat1": "Addmm",
    "mat2": "Mm Bmm Addmm",
    "result": "Relu Sigmoid Tanh Softmax SafeSoftmax",
    **dict.fromkeys(
        ("query", "key", "value"),
        """
        ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu
        ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention
        """,
    ),
}


def _slots_by_node() -> dict[type, tuple[str, ...]]:
    slots: dict[type, tuple[str, ...]] = {compat.node_class("LeakyRelu", overload=1): ("result",)}
    for slot, names in _SAVERS.items():
        for kind in map(compat.node_class, names.split()):
            if compat.has_slot(kind, slot):
                slots[kind] = (*slots.get(kind, ()), slot)
    return slots


SLOTS = _slots_by_node()


class ActivationNode(NamedTuple):
    function: Callable[..., Tensor]
    options: tuple[str, ...] = ()  # the function's keywords, which the node saves under the same names
    # An inexact one's last bits may depend on how its argument lies in memory.
    is_exact: bool = False


ADD, MUL, CLAMP = compat.node_class("Add"), compat.node_class("Mul"), compat.node_class("Hardtanh")
CAST, CLONE = compat.node_class("ToCopy"), compat.node_class("Clone")
CHANNEL_NORM = compat.node_class_of(ChannelNormFunction)
CAT, DROPOUT = compat.node_class("Cat"), compat.node_class("NativeDropout")
REENTRANT_CHECKPOINT = compat.node_class_of(CheckpointFunction)
# A norm that runs as torch's operator, or as it was written, leaves one of these.
OTHER_NORMS = set(map(compat.node_class, (*_TORCH_NORMS.split(), "Rsqrt", "Sqrt")))
RESHAPES = set(map(compat.node_class, ("Alias", "View", "UnsafeView", "ReshapeAlias")))
TRANSPOSE, PERMUTE = compat.node_class("Transpose"), compat.node_class("Permute")
_OTHER_VIEWS = "T Expand Select Slice Unsqueeze Split SplitWithSizes Unbind AsStrided Unfold Diagonal"
VIEWS = {*RESHAPES, TRANSPOSE, PERMUTE, *map(compat.node_class, _OTHER_VIEWS.split())}
VIEWS |= {compat.node_class("Squeeze", overload) for overload in range(3)}
ACTIVATIONS = {
    compat.node_class("Relu"): ActivationNode(torch.relu, is_exact=True),
    CLAMP: ActivationNode(F.hardtanh, ("min_val", "max_val"), is_exact=True),
    compat.node_class("LeakyRelu"): ActivationNode(F.leaky_relu, ("negative_slope",), is_exact=True),
    compat.node_class("LeakyRelu", overload=1): ActivationNode(F.leaky_relu, ("negative_slope",), is_exact=True),
    compat.node_class("Hardswish"): ActivationNode(F.hardswish),
    compat.node_class("Silu"): ActivationNode(F.silu),
    compat.node_class("Mish"): ActivationNode(F.mish),
    compat.node_class("Gelu"): ActivationNode(F.gelu, ("approximate",)),
}


def is_a_backup(tensor: Tensor, saver: Any) -> bool:
    """A step in place saves a copy of its operand, and then writes over the original."""
    maker: Any = tensor.grad_fn
    is_a_copy = type(maker) is CLONE and maker is not saver
    return is_a_copy and saver.next_functions[0] == maker.next_functions[0]

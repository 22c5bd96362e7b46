"""Liger's RMSNorm, which is a Triton kernel of its own and so cannot be recognised by its formula.

Liger builds a model from its own classes, or binds their `forward` to the modules of one that exists.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from fusednorm import functional

# Liger sets this on a module just before it binds its forward.
ATTRIBUTE = "casting_mode"


def norm_class() -> Any:
    """Returns None unless the program has imported it."""
    return getattr(sys.modules.get("liger_kernel.transformers.rms_norm"), "LigerRMSNorm", None)


def is_its_forward(function: object) -> bool:
    return (kind := norm_class()) is not None and function is kind.forward


def may_patch(kind: Any) -> bool:
    """A class that has its own use for the attribute is none that Liger knows."""
    names = getattr(getattr(kind.forward, "__code__", None), "co_names", ())
    return is_its_forward(kind.forward) or not (hasattr(kind, ATTRIBUTE) or ATTRIBUTE in names)


def has_patched(module: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():  # it would look `forward` up on the class. Liger binds this one with it
        return "extra_repr" in module.__dict__
    return is_its_forward(getattr(module.__dict__.get("forward"), "__func__", None))


def rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    """Liger's casting modes differ only in where they round. This rounds once."""
    return functional.rms_norm(
        hidden_states,
        hidden_states.shape[-1:],
        module.weight,
        module.variance_epsilon,
        weight_offset=0.0 if module.weight is None else module.offset,
        out_dtype=hidden_states.dtype,
    )

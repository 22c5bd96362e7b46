"""Decides from its code alone whether a module is worth tracing, so that most models never start Dynamo."""

import re
from types import FunctionType

import torch
from torch import fx, nn

from fusednorm import compat
from fusednorm.graph.bytecode import Reach, asks_for_its_class, has_operator, reach_of

MOST_MEMBERS = 12
_NORM_NAME = re.compile(r"Norm(?![a-z])")
_NORM_FUNCTIONS = {"layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm", "normalize"}


def is_named_a_norm(module: nn.Module) -> bool:
    return bool(_NORM_NAME.search(type(module).__name__)) or isinstance(module, compat.TORCH_NORMS)


def holds_norms(module: nn.Module) -> bool:
    return any(compat.is_norm_module(m) or is_named_a_norm(m) for m in compat.members_of(module) if m is not module)


def has_layers(module: nn.Module) -> bool:
    return any(next(compat.parameters_of(child), None) is not None for child in module.children())


def _computes_a_norm(reach: Reach) -> bool:
    """Whether it names one of torch's norms, or both a statistic and a root."""
    has_a_half = any(type(value) is float and abs(value) == 0.5 for code in reach.codes for value in code.co_consts)
    has_a_power = "pow" in reach.names or has_operator(reach.codes, "**")
    has_a_root = bool(reach.names & {"sqrt", "rsqrt"}) or (has_a_half and has_a_power)
    has_a_statistic = any(name.endswith(("mean", "var")) for name in reach.names)
    return bool(reach.names & _NORM_FUNCTIONS) or (has_a_root and has_a_statistic)


def may_be_a_norm(module: nn.Module) -> bool:
    """Under any name, a module with no matrices and no norms inside may be one. Others need "Norm" in theirs."""
    kind = compat.original_class(type(module))
    if any(isinstance(member, torch.jit.ScriptModule | fx.GraphModule) for member in compat.members_of(module)):
        return False
    if kind.forward in (nn.Module.forward, nn.Sequential.forward):
        return False
    is_a_leaf = not (holds_norms(module) or has_layers(module))
    if not is_named_a_norm(module):
        return is_a_leaf and _computes_a_norm(reach_of(module))
    if is_a_leaf or isinstance(module, compat.TORCH_NORMS):
        return True
    # A block that only calls its norm gains nothing. One that scales the result, as adaLN does, may.
    reach = reach_of(module)
    return _computes_a_norm(reach) or has_operator(reach.codes, "*")


def minds_a_subclass(module: nn.Module) -> bool:
    """`type(self)` would be the converted class. With `super`, in any method, that is an endless recursion."""
    methods = [
        method.__code__
        for kind in compat.original_class(type(module)).__mro__
        for name, method in vars(kind).items()
        if isinstance(method, FunctionType) and name != "__init__" and "super" in method.__code__.co_names
        if not kind.__module__.startswith("torch.")
    ]
    return any(map(asks_for_its_class, [*reach_of(module).codes, *methods]))

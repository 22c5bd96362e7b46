"""Tells whether a module is a norm before any input is at hand, by recording it on likely ones."""

import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fusednorm import compat
from fusednorm.graph.calls import formula
from fusednorm.graph.grow import find_norms
from fusednorm.graph.match import Match
from fusednorm.graph.nodes import Graph, Refusal
from fusednorm.graph.record import Example, record
from fusednorm.graph.standin import StandIn, original_class
from fusednorm.kernels.layout import strides_in_order

MOST_MEMBERS = 12
_NORM_NAME = re.compile(r"Norm(?![a-z])")
# A forward that mentions none of these computes no norm.
_TELLING_NAMES = {
    "rsqrt",
    "sqrt",
    "mean",
    "var",
    "std",
    *(f"{kind}_norm" for kind in ("layer", "rms", "batch", "group", "instance")),
}
_STATISTICS = _TELLING_NAMES | {
    "norm",
    "normalize",
    "sum",
    "var_mean",
    "std_mean",
    "linalg_norm",
    "linalg_vector_norm",
    "local_response_norm",
}
_WIDTH_NAMES = ("normalized_shape", "num_features", "num_channels", "hidden_size", "dim", "dim_norm", "group_size")
_CPU = torch.device("cpu")


class Finding(NamedTuple):
    formula: str | None  # None if the module is to be left alone
    reason: str = ""
    is_norm: bool = True  # False if it only holds norms, or only has a norm's name
    ends_with_batch_norm: bool = False  # and its children: no arithmetic of its own follows


NOT_A_NORM = Finding(None, is_norm=False)


def _widths(module: nn.Module) -> list[tuple[int, ...]]:
    """Shapes that the input may end in, the likeliest first."""
    members = sorted(module.modules(), key=lambda member: not compat.is_norm_module(member))
    found: list[Any] = [getattr(member, name, None) for member in members for name in _WIDTH_NAMES[:3]]
    for member in members:
        own = [*member.parameters(recurse=False), *member.buffers(recurse=False)]
        shapes = [tuple(n for n in tensor.shape if n != 1) for tensor in own[:1] if not isinstance(member, nn.Linear)]
        found = shapes + found if member is module else found + shapes
    found += [getattr(module, name, None) for name in _WIDTH_NAMES[3:]]
    shapes = [
        (size,) if isinstance(size, int) else tuple(size) for size in found if isinstance(size, int | tuple | list)
    ]
    return list(dict.fromkeys([*(s for s in shapes if s and all(isinstance(n, int) and n > 1 for n in s)), (32,)]))[:2]


def _likely_arguments(module: nn.Module, dtype: torch.dtype) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    def example(*shape: int) -> Example:
        return Example(torch.Size(shape), strides_in_order(shape, range(len(shape))), dtype, _CPU)

    parameters = list(inspect.signature(original_class(type(module)).forward).parameters.values())[2:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required, optional = [p.name for p in named if p.default is p.empty], [p.name for p in named if p.default is None]
    conditions = [(2, member.in_features) for member in module.modules() if isinstance(member, nn.Linear)][:1]
    for width in _widths(module):
        *_, channels = width
        for shape in (
            (2, 3, *width),
            (2, channels, 5, 7),
            (2, 3, 5, *width),
            (2, channels, 5),
            (2, channels, 3, 5, 7),
            (2, *width),
        ):
            for extra in [[name] for name in reversed(optional)] * bool(conditions) + [[]]:
                for other in [*conditions, shape] if required or extra else [shape]:
                    # Of several, a condition comes last, after a second stream like the first.
                    names = [*required, *extra]
                    yield (
                        (example(*shape),),
                        {name: example(*(other if name == names[-1] else shape)) for name in names},
                    )


def _finding(graph: Graph, matches: list[Match], holds_norms: bool) -> Finding:
    own = [match for match in matches if match.in_parent]
    if own:
        text = "; ".join(dict.fromkeys(map(formula, own)))
        after = graph.calls[graph.calls.index(own[0].last) + 1 :]
        ends = [match.op for match in matches] == ["batch_norm"] and all(node.in_child for node in after)
        return Finding(text, is_norm=not holds_norms, ends_with_batch_norm=ends)
    has_statistics = any(
        getattr(node.function, "__name__", "") in _STATISTICS and node.follows_input for node in graph.calls
    )
    return (
        Finding(None, "computes a formula that fusednorm has no kernel for")
        if has_statistics and not holds_norms
        else NOT_A_NORM
    )


def probe(module: nn.Module) -> Finding:
    """Under any name, a module with no matrices and no norms inside may be a norm. Others need "Norm" in theirs."""
    members, kind = list(module.modules()), original_class(type(module))
    is_named = bool(_NORM_NAME.search(kind.__name__)) or isinstance(module, compat.TORCH_NORMS)
    holds_norms = any(
        compat.is_norm_module(member) or _NORM_NAME.search(type(member).__name__) for member in members[1:]
    )
    has_layers = any(next(member.parameters(), None) is not None for member in module.children())
    if len(members) > MOST_MEMBERS or kind.forward in (nn.Module.forward, nn.Sequential.forward):
        return NOT_A_NORM
    if not is_named and (holds_norms or has_layers or kind.__module__.startswith("torch.")):
        return NOT_A_NORM
    could_be = is_named and not holds_norms and not has_layers
    try:
        stand_in = StandIn(module)
    except Refusal as refusal:
        return Finding(None, f"its forward {refusal}") if could_be else NOT_A_NORM
    if not (is_named or stand_in.reads.names & _TELLING_NAMES):
        return NOT_A_NORM
    tensors = stand_in.tensors_of(module) or []
    state = [Example.of(tensor)._replace(device=_CPU) for tensor in tensors]
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    finding = Finding(None, "its forward took none of the inputs tried") if could_be else NOT_A_NORM
    for arguments in _likely_arguments(module, dtype):
        try:
            with warnings.catch_warnings(action="ignore"), compat.quiet_fake_tensors():
                graph = record(module, stand_in, arguments, state)
        except Refusal as refusal:
            if module.training and isinstance(module, compat.BatchNormBase):
                # With no momentum it reads its count of batches. It then runs itself, with the operator swapped.
                vars(twin := object.__new__(type(module))).update(vars(module), training=False)
                return probe(twin)
            return Finding(None, f"its forward {refusal}") if could_be else NOT_A_NORM
        except Exception:  # not the input that it expects
            continue
        matches = [match for match in find_norms(graph) if is_named or match.op not in ("var", "std")]
        found = _finding(graph, matches, holds_norms)
        return found if found.formula is not None or is_named else NOT_A_NORM
    return finding

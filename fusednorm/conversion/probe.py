"""Tells whether a module is a norm before any input is at hand, by tracing a twin of it on likely ones.

Dynamo runs none of the user's code for real. A mistake here costs only speed, since each real call is traced anew.
"""

import inspect
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fusednorm import compat
from fusednorm.graph.calls import formula
from fusednorm.graph.forward import graph_of, reason_for
from fusednorm.graph.from_fx import Reading
from fusednorm.graph.grow import find_norms, find_variances

MOST_MEMBERS = 12
_NORM_NAME = re.compile(r"Norm(?![a-z])")
# Only a norm by name that has refused all inputs so far is given more than this many.
FEWEST_TRIES = 4
USUAL_WIDTH = 32
_STATISTICS = re.compile(r"sqrt|mean|var|std|sum|norm")
_WIDTH_NAMES = ("normalized_shape", "num_features", "num_channels", "hidden_size", "dim", "dim_norm", "group_size")


class Finding(NamedTuple):
    formula: str | None  # None if the module is to be left alone
    reason: str = ""
    is_norm: bool = True  # False if it only holds norms, or only has a norm's name
    ends_with_batch_norm: bool = False  # and its children: no arithmetic of its own follows


NOT_A_NORM = Finding(None, is_norm=False)


def _twin(module: nn.Module) -> nn.Module:
    """It is unconverted, has no hooks, and holds empty CPU tensors. Those that sharding emptied get a size back."""
    width = next((size for size in (getattr(module, name, None) for name in _WIDTH_NAMES) if size), USUAL_WIDTH)

    def like(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        shape = tensor.shape if tensor.numel() else getattr(tensor, "ds_shape", width)
        empty = torch.empty(shape, dtype=tensor.dtype, device="cpu")
        return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty

    twin = object.__new__(compat.original_class(type(module)))
    own = {name: value for name, value in vars(module).items() if name != "forward"}
    # In training, a BatchNorm may read its count of batches or its process group, which no probe can.
    vars(twin).update(own | vars(nn.Module()), training=module.training and not isinstance(module, compat.NormBase))
    for table, copy in ("_parameters", like), ("_buffers", like), ("_modules", lambda m: m if m is None else _twin(m)):
        vars(twin)[table] = {name: copy(value) for name, value in own[table].items()}
    return twin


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
    return list(
        dict.fromkeys([*(s for s in shapes if s and all(isinstance(n, int) and n > 1 for n in s)), (USUAL_WIDTH,)])
    )[:2]


def _likely_arguments(module: nn.Module, dtype: torch.dtype) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    example = partial(torch.empty, dtype=dtype, device="cpu")
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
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


def _finding(graph: fx.Graph, is_named: bool, holds_norms: bool) -> Finding:
    calls = Reading(graph).calls[:-1]
    matches = find_norms(calls, {}) or (find_variances(calls) if is_named else [])
    if own := [match for match in matches if match.in_parent]:
        text = "; ".join(dict.fromkeys(map(formula, own)))
        after = calls[calls.index(own[0].last) + 1 :]
        ends = [match.op for match in matches] == ["batch_norm"] and all(node.in_child for node in after)
        return Finding(text, is_norm=not holds_norms, ends_with_batch_norm=ends)
    names = [getattr(node.function, "__name__", "") for node in calls if node.follows_input]
    if is_named and not holds_norms and any(map(_STATISTICS.search, names)):
        return Finding(None, "computes a formula that fusednorm has no kernel for")
    return NOT_A_NORM


def probe(module: nn.Module) -> Finding:
    """Under any name, a module with no matrices and no norms inside may be a norm. Others need "Norm" in theirs."""
    members, kind = list(module.modules()), compat.original_class(type(module))
    is_named = bool(_NORM_NAME.search(kind.__name__)) or isinstance(module, compat.TORCH_NORMS)
    holds_norms = any(compat.is_norm_module(m) or _NORM_NAME.search(type(m).__name__) for m in members[1:])
    has_layers = any(next(member.parameters(), None) is not None for member in module.children())
    if len(members) > MOST_MEMBERS or kind.forward in (nn.Module.forward, nn.Sequential.forward):
        return NOT_A_NORM
    if not is_named and (holds_norms or has_layers or kind.__module__.startswith("torch.")):
        return NOT_A_NORM
    read, reason = partial(_finding, is_named=is_named, holds_norms=holds_norms), "torch.compile is switched off"
    accepted: Finding | None = None
    with (
        compat.unwatched(),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
        compat.quiet_fake_tensors(),
    ):
        twin = _twin(module)
        dtype = next((t.dtype for t in (*twin.parameters(), *twin.buffers()) if t.is_floating_point()), torch.float32)
        tries = _likely_arguments(twin, dtype) if compat.dynamo_is_on() else ()
        for number, (args, kwargs) in enumerate(tries):
            if number >= FEWEST_TRIES and (accepted or not is_named):
                break
            try:
                accepted = graph_of(kind.forward, twin, args, kwargs, read)
            except Exception as error:
                reason = "its forward took none of the inputs tried"
                if compat.is_dynamos_refusal(error):
                    reason = reason_for(error)
                    break
            # A formula that needs a certain width may be a norm for the next input.
            if accepted and (accepted.formula is not None or not accepted.is_norm):
                break
    return accepted or (Finding(None, reason) if is_named and not holds_norms and not has_layers else NOT_A_NORM)

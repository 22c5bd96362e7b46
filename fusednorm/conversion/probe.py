"""Tells whether a module is a norm before any input is at hand, by tracing a twin of it on likely ones.

Dynamo runs none of the user's code for real. A mistake here costs only speed, since each real call is traced anew.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusednorm import compat
from fusednorm.conversion import screening
from fusednorm.graph.calls import formula
from fusednorm.graph.forward import graph_of, reason_for
from fusednorm.graph.from_fx import Reading
from fusednorm.graph.grow import find_norms, find_variances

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
    is_whole: bool = True  # False if only a variance inside it has a kernel


NOT_A_NORM = Finding(None, is_norm=False)
_findings = WeakIdKeyDictionary()  # by class, and then by likeness


def _usable_shapes(candidates: list[Any]) -> list[tuple[int, ...]]:
    """Returns those that can be a width, and then the usual one. An attribute such as `dim` may be anything."""
    sized = [size for size in candidates if isinstance(size, int | tuple | list)]
    shapes = [(size,) if isinstance(size, int) else tuple(size) for size in sized]
    usable = [shape for shape in shapes if shape and all(isinstance(n, int) and n > 1 for n in shape)]
    return list(dict.fromkeys([*usable, (USUAL_WIDTH,)]))


def _twin(module: nn.Module, empty: Callable[..., Tensor]) -> nn.Module:
    """Returns an unconverted copy, with no hooks and fake CPU tensors. Those that sharding emptied get a size."""
    width = _usable_shapes([getattr(module, name, None) for name in _WIDTH_NAMES])[0]

    def like(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        shape = tensor.shape if tensor.numel() else getattr(tensor, "ds_shape", width)
        fake = empty(shape, dtype=tensor.dtype)
        return nn.Parameter(fake, requires_grad=False) if isinstance(tensor, nn.Parameter) else fake

    twin = object.__new__(compat.original_class(type(module)))
    own = {name: value for name, value in vars(module).items() if name != "forward"}
    # In training, a BatchNorm may read its count of batches or its process group, which no probe can.
    vars(twin).update(own | vars(nn.Module()), training=module.training and not isinstance(module, compat.NormBase))
    for table in "_parameters", "_buffers":
        vars(twin)[table] = {name: like(tensor) for name, tensor in own[table].items()}
    vars(twin)["_modules"] = {name: None if m is None else _twin(m, empty) for name, m in own["_modules"].items()}
    return twin


def _widths(module: nn.Module) -> list[tuple[int, ...]]:
    """Shapes that the input may end in, the likeliest first."""
    members = sorted(compat.members_of(module), key=lambda member: not compat.is_norm_module(member))
    found: list[Any] = [getattr(member, name, None) for member in members for name in _WIDTH_NAMES[:3]]
    for member in members:
        own = compat.own_tensors(member)
        shapes = [tuple(n for n in tensor.shape if n != 1) for tensor in own[:1] if not isinstance(member, nn.Linear)]
        found = shapes + found if member is module else found + shapes
    found += [getattr(module, name, None) for name in _WIDTH_NAMES[3:]]
    return _usable_shapes(found)[:2]


def _likely_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    for width in _widths(module):
        channels = width[-1]
        yield from ((2, 3, *width), (2, channels, 5, 7), (2, 3, 5, *width))
        yield from ((2, channels, 5), (2, channels, 3, 5, 7), (2, *width))


def _likely_arguments(
    module: nn.Module, example: Callable[..., Tensor]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required, optional = [p.name for p in named if p.default is p.empty], [p.name for p in named if p.default is None]
    # A Linear inside may take a condition, as adaLN's does. Only then are the optional arguments tried.
    conditions = [(2, member.in_features) for member in compat.members_of(module) if isinstance(member, nn.Linear)][:1]
    with_an_option = [[*required, name] for name in reversed(optional)] if conditions else []
    for shape in _likely_shapes(module):
        for names in [*with_an_option, required]:
            # Of several, a condition comes last, after a second stream like the first.
            for last in [*conditions, shape] if names else [shape]:
                yield (example(shape),), {name: example(last if name == names[-1] else shape) for name in names}


def _finding(graph: fx.Graph, is_named: bool, holds_norms: bool) -> Finding:
    calls = Reading(graph).calls[:-1]
    matches = find_norms(calls, {}) or (find_variances(calls) if is_named else [])
    if own := [match for match in matches if match.in_parent]:
        text = "; ".join(dict.fromkeys(map(formula, own)))
        after = calls[calls.index(own[0].last) + 1 :]
        ends = [match.op for match in matches] == ["batch_norm"] and all(node.in_child for node in after)
        return Finding(
            text, is_norm=not holds_norms, ends_with_batch_norm=ends, is_whole=own[0].op not in ("var", "std")
        )
    names = [getattr(node.function, "__name__", "") for node in calls if node.follows_input]
    if is_named and not holds_norms and any(map(_STATISTICS.search, names)):
        return Finding(None, "computes a formula that fusednorm has no kernel for")
    return NOT_A_NORM


def _fake_empty(mode: Any, shape: Any, dtype: torch.dtype) -> Tensor:
    with mode:
        return torch.empty(shape, dtype=dtype, device="cpu")


def _trace_twin(module: nn.Module, read: Callable[[fx.Graph], Finding]) -> Finding | str:
    """Returns the finding, or why there is none."""
    empty = partial(_fake_empty, compat.fake_tensors())
    twin, accepted, reason = _twin(module, empty), None, "its forward took none of the inputs tried"
    tensors = (tensor for member in compat.members_of(twin) for tensor in compat.own_tensors(member))
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    for number, (args, kwargs) in enumerate(_likely_arguments(twin, partial(empty, dtype=dtype))):
        if number >= FEWEST_TRIES and (accepted or not screening.is_named_a_norm(module)):
            break
        try:
            accepted = graph_of(type(twin).forward, twin, args, kwargs, read)
        except Exception as error:
            if compat.is_dynamos_refusal(error):
                return accepted or reason_for(error)
        # A formula that needs a certain width may be a norm for the next input.
        if accepted and (accepted.formula is not None or not accepted.is_norm):
            break
    return accepted or reason


def _likeness(module: nn.Module) -> Hashable:
    """Modules that differ only in their sizes and rates share one probe. A small integer may be a dimension."""
    parts: list[Any] = []
    for member in compat.members_of(module):
        options = [
            (name, value)
            for name, value in vars(member).items()
            if value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 5)
        ]
        ranks = [(name, tensor.dim()) for name, tensor in member._parameters.items() if tensor is not None]
        forward = inspect.getattr_static(compat.original_class(type(member)), "forward")
        parts += [type(member).__qualname__, id(forward), *options, *ranks]
    return tuple(parts)


def probe(module: nn.Module) -> Finding:
    if len(list(islice(compat.members_of(module), screening.MOST_MEMBERS + 1))) > screening.MOST_MEMBERS:
        return NOT_A_NORM
    known, likeness = _findings.setdefault(compat.original_class(type(module)), {}), _likeness(module)
    if likeness not in known and not screening.may_be_a_norm(module):
        known[likeness] = NOT_A_NORM
    if known.get(likeness) is NOT_A_NORM:
        return NOT_A_NORM
    is_named, holds_norms = screening.is_named_a_norm(module), screening.holds_norms(module)
    is_listed = is_named and not holds_norms and not screening.has_layers(module)
    if obstacle := compat.obstacle_to_tracing():
        return Finding(None, obstacle) if is_listed else NOT_A_NORM
    if likeness not in known:
        found: Finding | str = "it asks for its own class, which convert would change"
        if not screening.minds_a_subclass(module):
            with (
                compat.signals_deferred(),
                compat.unwatched(),
                torch.inference_mode(False),
                warnings.catch_warnings(action="ignore"),
                compat.quiet_fake_tensors(),
            ):
                found = _trace_twin(module, partial(_finding, is_named=is_named, holds_norms=holds_norms))
        if isinstance(found, str):
            found = Finding(None, found) if is_listed else NOT_A_NORM
        known[likeness] = found
    return known[likeness]

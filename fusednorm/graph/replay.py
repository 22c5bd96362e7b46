"""The forward of a recognised module: find a recording that suits the call, or make one."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusednorm import compat
from fusednorm.graph.grow import find_norms
from fusednorm.graph.nodes import Refusal, is_constant
from fusednorm.graph.record import Example, ambient, record
from fusednorm.graph.rewrite import Program
from fusednorm.graph.standin import StandIn
from fusednorm.graph.swap import SwappedOperators
from fusednorm.ops import dispatch
from fusednorm.ops.cache import SHAPES_KEPT, VARIANTS_KEPT, can_be_kept, requested_backend

# Of one class and kind of call: its widths and settings, and the shapes of any forward that reads its input's.
RECORDINGS_KEPT = 256


class _Recording(NamedTuple):
    stand_in: StandIn
    state: list[Example]
    arguments: list[Example] | None  # None if it suits any sizes
    program: Program | None  # None if the forward has to run itself


@lru_cache(SHAPES_KEPT)
def _guarded(*key: Hashable) -> list[tuple[_Recording, Callable[..., bool]]]:
    """By the exact call."""
    return []


@lru_cache(SHAPES_KEPT)
def _recordings(*key: Hashable) -> list[_Recording]:
    """By the call without its sizes."""
    return []


def _without_sizes(tensor: Tensor) -> Hashable:
    """What decides how a tensor broadcasts, and the layout of what is computed from it."""
    order = sorted(range(tensor.dim()), key=tensor.stride)
    reach = [1, *(tensor.stride(d) * tensor.shape[d] for d in order)]
    gaps = [
        (min(tensor.shape[d], 2), min(tensor.stride(d), 1), tensor.stride(d) == reach[place])
        for place, d in enumerate(order)
    ]
    return tensor.dtype, tensor.device, *order, *gaps


def _record(
    module: nn.Module, stand_in: StandIn, args: Any, kwargs: Any, given: list[Example], state: list[Example]
) -> _Recording:
    def example(value: Any) -> Any:
        return Example.of(value) if isinstance(value, Tensor) else value

    try:
        graph = record(module, stand_in, (tuple(map(example, args)), {k: example(v) for k, v in kwargs.items()}), state)
    except Exception as error:  # the forward itself will raise any that is the caller's
        dispatch.logger.debug("%s runs its own forward: %s", type(module).__name__, error)
        return _Recording(stand_in, state, None if isinstance(error, Refusal) else given, None)
    matches = find_norms(graph)
    program = Program(graph, matches) if matches else None
    dispatch.logger.debug("%s is recorded, with %d norms found", type(module).__name__, len(matches))
    return _Recording(stand_in, state, None if program and program.suits_any_size else given, program)


def _find(
    module: nn.Module, args: Any, kwargs: Any, inputs: list[Tensor], key: Sequence[Hashable]
) -> _Recording | None:
    if not can_be_kept(inputs, ()) or not all(
        isinstance(v, Tensor) or is_constant(v) for v in (*args, *kwargs.values())
    ):
        return None
    given, known = [Example.of(tensor) for tensor in inputs], _recordings(*key, *map(_without_sizes, inputs))
    for recording in (recording for recording in known if recording.arguments in (None, given)):
        state = recording.stand_in.tensors_of(module)
        if state is not None and can_be_kept(state, ()) and list(map(Example.of, state)) == recording.state:
            return recording
    if not can_be_kept([*module.parameters(), *module.buffers()], ()):
        return None
    try:
        stand_in = StandIn(module)
    except Refusal as refusal:
        dispatch.logger.debug("%s runs its own forward: %s", type(module).__name__, refusal)
        return None
    if (state := stand_in.tensors_of(module)) is None or not can_be_kept(state, ()):
        return None
    if any(stand_in.reads.names & vars(tensor).keys() for tensor in (*inputs, *state)):  # a fake would lack them
        return None
    recording = _record(module, stand_in, args, kwargs, given, list(map(Example.of, state)))
    known[:] = recording, *known[: RECORDINGS_KEPT - 1]
    return recording


def unreplayed(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # A norm inside it has been converted, or left, by itself.
    if any(compat.is_norm_module(child) or list(child.children()) for child in module.children()):
        return forward(module, *args, **kwargs)

    def swapped() -> Any:
        with SwappedOperators(module):
            return forward(module, *args, **kwargs)

    return compat.undoing_its_effects(swapped)


def replay(module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `forward(module, *args, **kwargs)` gives."""
    if compat.is_exporting() and not compat.is_synchronised(module):
        return forward(module, *args, **kwargs)
    if torch.compiler.is_compiling() or compat.forward_ad_active() or compat.has_function_modes():
        return unreplayed(module, forward, args, kwargs)
    values = (*args, *kwargs.values())
    inputs = [value for value in values if isinstance(value, Tensor)]
    backend = requested_backend()
    try:
        key: tuple[Any, ...] = (
            type(module),
            forward,
            backend,
            ambient(),
            *kwargs,
            *[Tensor if isinstance(v, Tensor) else (v,) for v in values],
        )
        guarded = _guarded(inputs[0].shape, *key)
    except (IndexError, RuntimeError, TypeError):  # no tensor, a nested one, or an argument that can change
        return unreplayed(module, forward, args, kwargs)
    for recording, matches in guarded:
        if (state := recording.stand_in.tensors_of(module)) is not None and matches(*inputs, *state):
            break
    else:
        if dispatch.choose(inputs[0].device)[0] == "torch" and not compat.is_synchronised(module):
            return forward(module, *args, **kwargs)
        if (found := _find(module, args, kwargs, inputs, key)) is None:
            return unreplayed(module, forward, args, kwargs)
        recording, state = found, found.stand_in.tensors_of(module)
        if (
            state is None
            or not can_be_kept(state, ())
            or not (matches := compat.guard_for([*inputs, *state]))(*inputs, *state)
        ):
            return unreplayed(module, forward, args, kwargs)
        guarded[:] = (recording, matches), *guarded[: VARIANTS_KEPT - 1]
    if recording.program is None:
        return unreplayed(module, forward, args, kwargs)
    return recording.program(module, (*inputs, *state))

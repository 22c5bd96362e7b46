"""Typed pointers into tensors, and vector loads and stores that convert to and from half types.

`live` is the number of lanes that touch memory; LANES or more means all of them.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from fusednorm.kernels.cpu.halves import STORAGE, narrow, widen
from fusednorm.kernels.cpu.vector import I32, LANES, Lowering, VectorType, broadcast, call, lanes_of, primitive

# A record holds an example tensor or None, and compiled code finds a `PointerType` in its place.
Pointer: TypeAlias = Annotated[Any, "pointer"]


class PointerType(types.Type):
    """Values are stored as the torch dtype named `storage`, and computed on as `element`."""

    def __init__(self, storage: str, element: Any) -> None:
        self.storage, self.element = storage, element
        super().__init__(f"Pointer[{storage} as {element}]")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, STORAGE[pointer.storage].as_pointer())


def _access(
    builder: Any, pointer: PointerType, args: Any, whole: Callable[..., Any], masked: Callable[..., Any]
) -> Any:
    """Emit a plain vector access with a masked one for ragged ends, which some processors run slowly."""
    base, index, live = args[:3]
    stored = ir.VectorType(STORAGE[pointer.storage], LANES)
    address = builder.bitcast(builder.gep(base, [index]), stored.as_pointer())
    results = []
    with builder.if_else(builder.icmp_signed(">=", live, live.type(LANES)), likely=True) as (is_whole, is_ragged):
        with is_whole:
            results.append((whole(address), builder.block))
        with is_ragged:
            mask = builder.icmp_signed("<", lanes_of(I32), broadcast(builder, builder.trunc(live, I32)))
            results.append((masked(address, mask, f"v{LANES}{stored.element.intrinsic_name}.p0"), builder.block))
    if isinstance(results[0][0].type, ir.VoidType):
        return None
    merged = builder.phi(results[0][0].type)
    for result in results:
        merged.add_incoming(*result)
    return merged


@primitive
def load_or(typing: Any, pointer: Any, index: Any, live: Any, fill: Any) -> Lowering:
    """A vector of values from `index` on, with `fill` in the lanes that are not live."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def widened(raw: Any) -> Any:
            return widen(context, builder, raw, pointer.storage, args[3].type)

        def masked(address: Any, mask: Any, suffix: str) -> Any:
            stored = ir.VectorType(STORAGE[pointer.storage], LANES)
            raw = call(builder, f"llvm.masked.load.{suffix}", stored, address, I32(1), mask, stored(None))
            return builder.select(mask, widened(raw), args[3])

        return _access(builder, pointer, args, lambda address: widened(builder.load(address, align=1)), masked)

    return fill(pointer, types.int64, types.int64, fill), emit


@primitive
def load(typing: Any, pointer: Any, index: Any, live: Any) -> Lowering:
    """A vector of values from `index` on, with 0 in the lanes that are not live."""
    vector = VectorType(pointer.element)
    _, emit_load = load_or._defn(typing, pointer, index, live, vector)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(context, builder, signature, (*args, context.get_constant_null(vector)))

    return vector(pointer, types.int64, types.int64), emit


@primitive
def store(typing: Any, pointer: Any, index: Any, live: Any, value: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        raw = narrow(context, builder, args[3], pointer.storage)

        def masked(address: Any, mask: Any, suffix: str) -> Any:
            return call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), raw, address, I32(1), mask)

        _access(builder, pointer, args, lambda address: builder.store(raw, address, align=1), masked)

    return types.void(pointer, types.int64, types.int64, value), emit


@primitive
def splat(typing: Any, pointer: Any, index: Any) -> Lowering:
    """One value in every lane."""
    vector = VectorType(pointer.element)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raw = broadcast(builder, builder.load(builder.gep(args[0], [args[1]]), align=1))
        return widen(context, builder, raw, pointer.storage, context.get_value_type(vector))

    return vector(pointer, types.int64), emit


@primitive
def put(typing: Any, pointer: Any, index: Any, value: Any) -> Lowering:
    """Store the first lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        raw = builder.extract_element(narrow(context, builder, args[2], pointer.storage), I32(0))
        builder.store(raw, builder.gep(args[0], [args[1]]), align=1)

    return types.void(pointer, types.int64, value), emit


@primitive
def rounded(typing: Any, pointer: Any, value: Any) -> Lowering:
    """`value` as it would read back from `pointer`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raw = narrow(context, builder, args[1], pointer.storage)
        return widen(context, builder, raw, pointer.storage, args[1].type)

    return value(pointer, value), emit


@primitive
def present(typing: Any, pointer: Any) -> Lowering:
    return types.boolean(pointer), lambda context, builder, _, args: cgutils.is_not_null(builder, args[0])


@primitive
def shifted(typing: Any, pointer: Any, offset: Any) -> Lowering:
    """The pointer to a later element. A null one stays null."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(cgutils.is_null(builder, args[0]), args[0], builder.gep(args[0], [args[1]]))

    return pointer(pointer, types.int64), emit


@primitive
def null(typing: Any, like: Any) -> Lowering:
    return like(like), lambda context, *_: context.get_constant_null(like)


@primitive
def only_if(typing: Any, is_there: Any, pointer: Any) -> Lowering:
    """Given a constant, it lets the compiler decide every test of whether the pointer is present."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.assume(builder.or_(builder.not_(args[0]), cgutils.is_not_null(builder, args[1])))
        return builder.select(args[0], args[1], context.get_constant_null(pointer))

    return pointer(types.boolean, pointer), emit


@primitive
def prefetch(typing: Any, pointer: Any, index: Any) -> Lowering:
    """Start a read into the second-level cache; harmless at any address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        for line in range(0, LANES * context.get_abi_sizeof(STORAGE[pointer.storage]), 64):
            call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(address, [I32(line)]), I32(0), I32(2), I32(1))

    return types.void(pointer, types.int64), emit


def stack_allocator(size: int) -> Any:
    """An intrinsic that reserves `size` values on the stack, in a pointer's compute precision."""

    def allocate(typing: Any, like: Any) -> Lowering:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            memory = cgutils.alloca_once(builder, context.get_value_type(like.element), size)
            memory.align = 64
            return memory

        return PointerType(like.element.name, like.element)(like), emit

    return primitive(allocate)

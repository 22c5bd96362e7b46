"""The checksum of `contracts.py`, as a kernel and as steps for other kernels."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from torch import Tensor

from fusednorm.kernels.contracts import CHECKSUM_MIXER, CHECKSUM_STEP
from fusednorm.kernels.cpu.halves import INTS
from fusednorm.kernels.cpu.launch import Pipeline
from fusednorm.kernels.cpu.memory import Pointer, load, prefetch, present, rounded, stack_allocator, store
from fusednorm.kernels.cpu.plans import AHEAD, SPAN, cdiv
from fusednorm.kernels.cpu.strips import along, over_strip
from fusednorm.kernels.cpu.vector import I32, LANES, Lowering, broadcast, call, full, lanes_of, primitive
from fusednorm.kernels.description import Buffer, Launch, Launches, new_checksum

new_lane_sums = stack_allocator(LANES)


def _words(builder: Any, values: Any) -> Any:
    """One 32-bit word for each value."""
    integer = ir.IntType(32 if values.type.element == ir.FloatType() else 64)
    bits = builder.bitcast(values, ir.VectorType(integer, LANES))
    is_negative_zero = builder.icmp_unsigned("==", bits, broadcast(builder, integer(1 << integer.width - 1)))
    bits = builder.select(is_negative_zero, broadcast(builder, integer(0)), bits)
    bits = builder.select(builder.fcmp_unordered("uno", values, values), broadcast(builder, integer(-1)), bits)
    if integer.width == 32:
        return bits
    upper = builder.trunc(builder.lshr(bits, broadcast(builder, integer(32))), INTS)
    return builder.add(builder.mul(upper, broadcast(builder, I32(CHECKSUM_MIXER))), builder.trunc(bits, INTS))


@primitive
def add_to_lane_sums(typing: Any, lane_sums: Any, index: Any, live: Any, values: Any) -> Lowering:
    """`values` lie at `index` in their tensor."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def each(number: int) -> Any:
            return broadcast(builder, I32(number))

        address, first = builder.bitcast(args[0], INTS.as_pointer()), builder.trunc(args[1], I32)
        keys = builder.add(
            broadcast(builder, builder.mul(first, I32(CHECKSUM_STEP))), builder.mul(lanes_of(I32), each(CHECKSUM_STEP))
        )
        words = builder.add(_words(builder, args[3]), keys)
        words = builder.mul(builder.xor(words, builder.lshr(words, each(16))), each(CHECKSUM_MIXER))
        words = builder.xor(words, builder.lshr(words, each(15)))
        is_live = builder.icmp_signed("<", lanes_of(I32), broadcast(builder, builder.trunc(args[2], I32)))
        builder.store(builder.add(builder.load(address), builder.select(is_live, words, each(0))), address)

    return types.void(lane_sums, types.int64, types.int64, values), emit


@primitive
def add_to_checksum(typing: Any, checksum: Any, lane_sums: Any) -> Lowering:
    """Threads may add in any order, since integers do not round."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lanes = builder.load(builder.bitcast(args[1], INTS.as_pointer()))
        total = call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, lanes)
        builder.atomic_rmw("add", args[0], builder.zext(total, ir.IntType(64)), "monotonic")

    return types.void(checksum, lane_sums), emit


@over_strip
def _checksum_strip(at: int, live: int, x: Pointer, factor: Pointer, y: Pointer, lane_sums: Pointer) -> None:
    prefetch(x, at + AHEAD)
    values = load(x, at, live)
    if present(factor):
        prefetch(factor, at + AHEAD)
        values *= load(factor, at, live)
    if present(y):
        store(y, at, live, values)
        values = rounded(y, values)
    add_to_lane_sums(lane_sums, at, live, values)


def checksum_spans(first: int, last: int, arguments: Any) -> None:
    call = arguments[0]
    lane_sums = new_lane_sums(call.x)
    store(lane_sums, 0, LANES, full(call.x, 0))
    strip = along(first * SPAN, min(last * SPAN, call.elements) - first * SPAN)
    _checksum_strip(strip, call.x, call.factor, call.y, lane_sums)
    add_to_checksum(call.checksum, lane_sums)


class Checksum(NamedTuple):
    x: Pointer
    factor: Pointer
    y: Pointer
    checksum: Pointer
    elements: int


_checksum = Pipeline(Checksum, checksum_spans)


def zeroed(total: Buffer) -> Launch:
    """The threads add their parts to it."""
    return Launch(Tensor.zero_, (total,))


def checksum(x: Tensor, factor: Tensor | None, y: Buffer | None) -> Launches:
    count, total = x.numel(), new_checksum(x.device)
    return [
        zeroed(total),
        _checksum.launch((x, factor, y, total), tasks=(cdiv(count, SPAN),), elements=count, numbers=(count,)),
    ]

"""IR that converts vectors between storage and compute precision, rounding to nearest even."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusednorm.kernels.cpu.vector import I32, LANES, broadcast, call

STORAGE = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.IntType(16),
    "bfloat16": ir.IntType(16),
    "int64": ir.IntType(64),
}
SUBNORMAL = 32  # as the class of a value, in AVX-512's test
SHORTS, INTS, HALVES, FLOATS = (ir.VectorType(t, LANES) for t in (ir.IntType(16), I32, ir.HalfType(), ir.FloatType()))


class _BFloatType(ir.Type):
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


def _converts_float16(context: Any) -> bool:
    # Without F16C, LLVM calls a runtime routine that the JIT does not link.
    triple, _, features = context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


def _converts_bfloat16(context: Any) -> bool:
    return LANES == 32 and "+avx512bf16" in context.codegen().magic_tuple()[2]


def _ints(builder: Any, value: int) -> Any:
    return broadcast(builder, I32(value))


def _resize(builder: Any, value: Any, target: Any) -> Any:
    if value.type == target:
        return value
    return builder.fptrunc(value, target) if target == FLOATS else builder.fpext(value, target)


def widen(context: Any, builder: Any, raw: Any, storage: str, target: Any) -> Any:
    if storage == "int64":
        return builder.sitofp(raw, target)
    if storage == "bfloat16" and LANES == 16:
        raw = builder.bitcast(builder.shl(builder.zext(raw, INTS), _ints(builder, 16)), FLOATS)
    elif storage == "bfloat16":
        # With AVX-512, one shuffle puts each value in an upper half, which is half the work.
        places = [place for lane in range(LANES) for place in (LANES, lane)]
        spread = builder.shuffle_vector(raw, SHORTS(None), ir.Constant(ir.VectorType(I32, 2 * LANES), places))
        raw = builder.bitcast(spread, FLOATS)
    elif storage == "float16" and _converts_float16(context):
        raw = builder.fpext(builder.bitcast(raw, HALVES), FLOATS)
    elif storage == "float16":
        raw = _widen_float16(builder, raw)
    return _resize(builder, raw, target)


def narrow(context: Any, builder: Any, value: Any, storage: str) -> Any:
    if storage == "int64":
        return builder.fptosi(value, ir.VectorType(STORAGE[storage], LANES))
    if storage == "float64":
        return _resize(builder, value, ir.VectorType(STORAGE[storage], LANES))
    value = _resize(builder, value, FLOATS)
    if storage == "bfloat16":
        return (_narrow_bfloat16_natively if _converts_bfloat16(context) else _narrow_bfloat16)(builder, value)
    if storage == "float16" and _converts_float16(context):
        return builder.bitcast(builder.fptrunc(value, HALVES), SHORTS)
    return _narrow_float16(builder, value) if storage == "float16" else value


def _rounding(builder: Any, bits: Any, dropped: int) -> Any:
    """`bits`, changed so that dropping the lowest ones rounds."""
    odd = builder.and_(builder.lshr(bits, _ints(builder, dropped)), _ints(builder, 1))
    below_half = _ints(builder, (1 << dropped - 1) - 1)
    return builder.add(builder.add(bits, below_half), odd)


def _narrow_bfloat16(builder: Any, value: Any) -> Any:
    is_nan = builder.fcmp_unordered("uno", value, value)
    bits = builder.or_(builder.sext(is_nan, INTS), _rounding(builder, builder.bitcast(value, INTS), 16))
    # One shuffle picks the upper halves, where a shift and a truncation would take three times the work.
    pairs = builder.bitcast(bits, ir.VectorType(SHORTS.element, 2 * LANES))
    return builder.shuffle_vector(pairs, pairs, ir.Constant(INTS, list(range(1, 2 * LANES, 2))))


def _narrow_bfloat16_natively(builder: Any, value: Any) -> Any:
    """The instruction flushes subnormals to zero, so a vector that holds one goes the long way."""
    places = ir.VectorType(I32, LANES // 2)
    low, high = (
        builder.shuffle_vector(value, value, places(list(range(at, at + LANES // 2)))) for at in (0, LANES // 2)
    )
    mask = ir.VectorType(ir.IntType(1), LANES // 2)
    subnormals = [call(builder, "llvm.x86.avx512.fpclass.ps.512", mask, half, I32(SUBNORMAL)) for half in (low, high)]
    has_subnormals = cgutils.is_not_null(builder, builder.bitcast(builder.or_(*subnormals), ir.IntType(LANES // 2)))
    flushed = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BFloatType(), LANES), high, low)
    result = cgutils.alloca_once_value(builder, builder.bitcast(flushed, SHORTS))
    with builder.if_then(has_subnormals, likely=False):
        builder.store(_narrow_bfloat16(builder, value), result)
    return builder.load(result)


def _widen_float16(builder: Any, raw: Any) -> Any:
    bits = builder.zext(raw, INTS)
    magnitude = builder.shl(builder.and_(bits, _ints(builder, 0x7FFF)), _ints(builder, 13))
    rebiased = builder.fmul(builder.bitcast(magnitude, FLOATS), broadcast(builder, ir.FloatType()(2.0**112)))
    is_finite = builder.icmp_unsigned("<", magnitude, _ints(builder, 0x7C00 << 13))
    wide = builder.select(
        is_finite, builder.bitcast(rebiased, INTS), builder.or_(magnitude, _ints(builder, 0x7F800000))
    )
    sign = builder.shl(builder.and_(bits, _ints(builder, 0x8000)), _ints(builder, 16))
    return builder.bitcast(builder.or_(wide, sign), FLOATS)


def _narrow_float16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, INTS)
    magnitude = builder.and_(bits, _ints(builder, 0x7FFFFFFF))
    # Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
    aligned = builder.fadd(builder.bitcast(magnitude, FLOATS), broadcast(builder, ir.FloatType()(0.5)))
    half = builder.sub(builder.bitcast(aligned, INTS), _ints(builder, 126 << 23))
    normal = builder.lshr(_rounding(builder, builder.sub(magnitude, _ints(builder, 112 << 23)), 13), _ints(builder, 13))
    infinity, nan = _ints(builder, 0x7C00), _ints(builder, 0x7E00)
    for start, result in (113 << 23, normal), (143 << 23, infinity), (0x7F800001, nan):
        half = builder.select(builder.icmp_unsigned(">=", magnitude, _ints(builder, start)), result, half)
    sign = builder.and_(builder.lshr(bits, _ints(builder, 16)), _ints(builder, 0x8000))
    return builder.trunc(builder.or_(half, sign), SHORTS)

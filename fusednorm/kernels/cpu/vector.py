"""A SIMD type for Numba, with arithmetic.

Explicit lanes fix the order of every sum, so results do not depend on what the auto-vectoriser
chose, and no fast-math flag is needed that could rewrite `(x - hi) - lo` or drop a NaN.
A number next to a vector is converted to the vector's precision.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Two registers of float32 with AVX-512 or AVX2. One leaves loops waiting on latency, and four spill.
LANES = 32 if "+avx512bw" in cpu_target.target_context.codegen().magic_tuple()[2] else 16
LANE_BITS = LANES.bit_length() - 1
I32 = ir.IntType(32)
Vector: TypeAlias = Any  # exists only in compiled code
Lowering: TypeAlias = tuple[Any, Callable[..., Any]]


class VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector[{element}]")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


def primitive(typer: Callable[..., Lowering]) -> Any:
    """An intrinsic from a function that maps argument types to (result type, IR emitter)."""
    return intrinsic(typer)


def lanes_of(value: Any) -> ir.Constant:
    """The constant lane indices 0, 1, 2..., as a vector of integer type `value`."""
    return ir.Constant(ir.VectorType(value, LANES), list(range(LANES)))


def broadcast(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, LANES), None))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(declared, args)


def _widest(*arguments: Any) -> VectorType | None:
    return next((argument for argument in arguments if isinstance(argument, VectorType)), None)


def _as_vectors(context: Any, builder: Any, arguments: Any, values: Any) -> list[Any]:
    vector = _widest(*arguments)
    assert vector is not None
    return [
        value if argument == vector else broadcast(builder, context.cast(builder, value, argument, vector.element))
        for argument, value in zip(arguments, values, strict=True)
    ]


def _define_operator(op: Any, emit: Callable[..., Any], result: VectorType | None = None) -> None:
    type_callable(op)(lambda context: lambda a, b: _widest(a, b) and (result or _widest(a, b)))
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(op, *operands)(
            lambda context, builder, signature, args: emit(
                builder, *_as_vectors(context, builder, signature.args, args)
            )
        )


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name in "add", "sub", "mul", "truediv":
    _emit = getattr(ir.IRBuilder, "f" + _name.removeprefix("true"))
    _define_operator(getattr(operator, _name), _emit)
    _define_operator(getattr(operator, "i" + _name), _emit)
for _name, _symbol in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="), ("ne", "!="):
    _define_operator(getattr(operator, _name), _comparison(_symbol), VectorType(types.boolean))


def _llvm_math(name: str, *arguments: Any) -> Lowering:
    vector = _widest(*arguments)
    assert vector is not None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _as_vectors(context, builder, arguments, args)
        return call(builder, f"llvm.{name}.v{LANES}f{vector.element.bitwidth}", values[0].type, *values)

    return vector(*arguments), emit


@primitive
def fma(typing: Any, a: Any, b: Any, c: Any) -> Lowering:
    return _llvm_math("fmuladd", a, b, c)


@primitive
def sqrt(typing: Any, a: Any) -> Lowering:
    return _llvm_math("sqrt", a)


@primitive
def copysign(typing: Any, magnitude: Any, sign: Any) -> Lowering:
    return _llvm_math("copysign", magnitude, sign)


@primitive
def where(typing: Any, mask: Any, a: Any, b: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_as_vectors(context, builder, (a, b), args[1:]))

    return (a if isinstance(a, VectorType) else b)(mask, a, b), emit


@primitive
def full(typing: Any, like: Any, value: Any) -> Lowering:
    """`value` in every lane, in the precision of a vector or pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast(builder, context.cast(builder, args[1], value, like.element))

    return VectorType(like.element)(like, value), emit


@primitive
def lane(typing: Any, vector: Any, index: Any) -> Lowering:
    return vector.element(vector, types.int64), lambda context, builder, _, args: builder.extract_element(*args)


@primitive
def with_lane(typing: Any, vector: Any, index: Any, value: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_element(args[0], args[2], args[1])

    return vector(vector, types.int64, vector.element), emit


@primitive
def across(typing: Any, vector: Any) -> Lowering:
    """The sum of the lanes, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        for distance in (LANES >> step for step in range(1, LANES.bit_length())):
            partners = ir.Constant(ir.VectorType(I32, LANES), [i ^ distance for i in range(LANES)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
        return value

    return vector(vector), emit


@primitive
def any_lane(typing: Any, mask: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.is_not_null(builder, builder.bitcast(args[0], ir.IntType(LANES)))

    return types.boolean(mask), emit


@primitive
def assume(typing: Any, fact: Any) -> Lowering:
    """The compiler then drops the code for the other case."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.assume(args[0])

    return types.void(types.boolean), emit


@primitive
def is_double(typing: Any, vector: Any) -> Lowering:
    return types.boolean(vector), lambda *_: ir.IntType(1)(vector.element == types.float64)


@primitive
def power_of_two(typing: Any, biased: Any) -> Lowering:
    """2**k in float32, from k + 127 in the low bits of `biased`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer = ir.IntType(biased.element.bitwidth)
        bits = builder.bitcast(args[0], ir.VectorType(integer, LANES))
        return builder.bitcast(builder.shl(bits, broadcast(builder, integer(23))), args[0].type)

    return biased(biased), emit

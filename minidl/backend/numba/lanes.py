"""A vector of float32 lanes for Numba kernels, which LLVM keeps in SIMD registers.

Numba vectorises long loops by itself, but not a loop over 6 or 16 channels, and it will not keep a
tile of a matrix product in registers. These few operations let a kernel say so outright. Positions
are flat, and nothing checks them. A `count` below the vector's length touches only that many
elements.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model


def _register_width() -> int:
    try:
        return 16 if binding.get_host_cpu_features().get("avx512f") else 8
    except RuntimeError:  # LLVM cannot tell on some systems
        return 8


intrinsic: Callable[[Any], Any] = extending.intrinsic
overload: Callable[[Any], Callable[[Any], Any]] = extending.overload

WIDTH = _register_width()
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Lanes(types.Type):  # type: ignore[misc]
    """Numba's name for LLVM's `<length x float>`."""

    def __init__(self, length: int) -> None:
        self.length = length
        super().__init__(name=f"Lanes({length})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(_FLOAT, lanes.length))


def _repeated(builder: Any, value: Any, length: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, length)(None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, length)(None))


def _address(context: Any, builder: Any, array_type: Any, array: Any, position: Any) -> Any:
    if array_type.dtype != types.float32 or array_type.layout != "C":
        raise TypeError(f"lanes hold float32 from dense memory, but got {array_type}")
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [position])


def _first(builder: Any, count: Any, length: int) -> Any:
    """A mask of the first `count` lanes."""
    numbers = ir.VectorType(_INT, length)(list(range(length)))
    return builder.icmp_signed("<", numbers, _repeated(builder, builder.trunc(count, _INT), length))


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _store_some(builder: Any, vector: Any, address: Any, count: Any) -> None:
    """Store one piece for each bit of `count`. A masked store is far slower on some processors."""
    while (half := vector.type.count // 2) > 0:
        lower, upper = (
            builder.shuffle_vector(vector, vector, ir.VectorType(_INT, half)(list(lanes)))
            for lanes in (range(half), range(half, 2 * half))
        )
        step = builder.and_(count, count.type(half))
        has_piece = builder.icmp_signed("!=", step, count.type(0))
        with builder.if_then(has_piece):
            builder.store(lower, builder.bitcast(address, lower.type.as_pointer()), align=4)
        vector, address = builder.select(has_piece, upper, lower), builder.gep(address, [step])


def _filled(length: int) -> Any:
    @intrinsic
    def fill(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _repeated(builder, arguments[0], length)

        return Lanes(length)(types.float32), emit

    return fill


# One value in every lane of one, two, four or eight registers
single, double, quadruple, octuple = (_filled(registers * WIDTH) for registers in (1, 2, 4, 8))


@intrinsic
def repeat(_: Any, like: Any, array: Any, position: Any) -> Any:
    """`array[position]` in every lane of a vector as long as `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments[1:])
        return _repeated(builder, builder.load(address, typ=_FLOAT), like.length)

    return like(like, array, types.intp), emit


@intrinsic
def load(_: Any, rest: Any, array: Any, position: Any, count: Any) -> Any:
    """`array[position : position + count]`, with the lanes of `rest` beyond `count`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rest_value, array_value, position, count = arguments
        vector = rest_value.type
        address = _address(context, builder, array, array_value, position)
        address = builder.bitcast(address, vector.as_pointer())
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(rest.length))) as (a, b):
            with a:
                builder.store(builder.load(address, align=4, typ=vector), result)
            with b:
                operands = [address, _INT(4), _first(builder, count, rest.length), rest_value]
                name = f"llvm.masked.load.v{rest.length}f32.p0"
                builder.store(_call(builder, name, vector, operands), result)
        return builder.load(result, typ=vector)

    return rest(rest, array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, value: Any, array: Any, position: Any, count: Any) -> Any:
    """`array[position : position + count] = value[:count]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, array_value, position, count = arguments
        address = _address(context, builder, array, array_value, position)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(value.length))) as (a, b):
            with a:
                builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)
            with b:
                _store_some(builder, vector, address, count)
        return context.get_dummy_value()

    return types.none(value, array, types.intp, types.intp), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, as one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{a.length}f32", arguments[0].type, list(arguments))

    return a(a, a, a), emit


@intrinsic
def if_equal(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a == b else otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *arguments[:2]), *arguments[2:])

    return a(a, a, a, a), emit


@intrinsic
def if_beats(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a > b else otherwise`, where NaN is greater than every number."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        challenger, best = arguments[:2]
        beats = builder.fcmp_unordered(">", challenger, best)  # true also if either is NaN
        beats = builder.and_(beats, builder.fcmp_ordered("ord", best, best))
        return builder.select(beats, *arguments[2:])

    return a(a, a, a, a), emit


@intrinsic
def nonzero_bits(_: Any, a: Any) -> Any:
    """An integer whose bit `i` is set if lane `i` is not zero. For up to 64 lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.fcmp_unordered("!=", arguments[0], arguments[0].type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(a.length)), ir.IntType(64))

    return types.uint64(a), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The number of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.uint64(types.uint64), emit


def _define(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def operate(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return a(a, a), emit

    @overload(python_operator)
    def _(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return operate(a, b)

        return implementation if isinstance(a, Lanes) and a == b else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")

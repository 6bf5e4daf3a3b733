"""Vectors of float lanes for Numba kernels, which LLVM keeps in SIMD registers.

Numba vectorises long loops by itself, but not a loop over 6 or 16 channels, and it will not keep a
tile of a matrix product in registers. These few operations let a kernel say so outright. Nothing
checks a position. A `count` below the vector's length touches only that many elements.
"""

import itertools
import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

from minidl.backend.numba.intrinsics import INT, first, intrinsic, nothing

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
# 64-bit ARM has 32 registers of 4 lanes, which serve as 16 of 8.
WIDTH, REGISTERS = (16, 32) if HAS_AVX512 else (8, 16)
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


class Lanes(types.Type):  # type: ignore[misc]
    """Numba's name for LLVM's `<length x float>`, or with 64 `bits` for `<length x double>`."""

    def __init__(self, length: int, bits: int = 32) -> None:
        self.length, self.bits = length, bits
        super().__init__(name=f"Lanes({length}, {bits})")


@extending.register_model(Lanes)
class _LanesModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = _FLOAT if lanes.bits == 32 else ir.DoubleType()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.length))


def _repeated(builder: Any, value: Any, length: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, length)(None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, length)(None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def _suffix(vector: Any) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"


def _address(builder: Any, vector: Any, pointer: Any, position: Any) -> Any:
    if pointer.type.pointee != vector.type.element:
        raise TypeError(f"cannot hold {pointer.type.pointee} in lanes of {vector.type.element}")
    return builder.bitcast(builder.gep(pointer, [position]), vector.type.as_pointer())


def _mask(builder: Any, vector: Any, count: Any) -> Any:
    """The first `count` lanes."""
    length = vector.type.count
    count = builder.select(builder.icmp_signed("<", count, INT(length)), count, INT(length))
    numbers = ir.VectorType(_INT, length)(list(range(length)))
    return builder.icmp_signed("<", numbers, _repeated(builder, builder.trunc(count, _INT), length))


@intrinsic(lambda length: Lanes(length.literal_value))
def zeros(builder: Any, length: Any) -> Any:
    """A constant number of lanes."""
    return ir.VectorType(_FLOAT, length.constant)(None)


@intrinsic(first)
def filled(builder: Any, like: Any, value: Any) -> Any:
    """A float32 `value` in every lane of a vector as long as `like`."""
    return _repeated(builder, value, like.type.count)


@intrinsic(first)
def load_all(builder: Any, like: Any, pointer: Any, position: Any) -> Any:
    """A vector as long as `like`, from `pointer[position]` on."""
    return builder.load(_address(builder, like, pointer, position), align=4)


@intrinsic(nothing)
def store_all(builder: Any, vector: Any, pointer: Any, position: Any) -> None:
    """All lanes of `vector`, to `pointer[position]` and on."""
    builder.store(vector, _address(builder, vector, pointer, position), align=4)


@intrinsic(first)
def load(builder: Any, rest: Any, pointer: Any, position: Any, count: Any) -> Any:
    """`pointer[position : position + count]`, with the lanes of `rest` beyond `count`."""
    address, result = (
        _address(builder, rest, pointer, position),
        cgutils.alloca_once(builder, rest.type),
    )
    with builder.if_else(_is_whole(builder, rest, count)) as (whole, masked):
        with whole:
            builder.store(builder.load(address, align=4), result)
        with masked:
            operands = address, _INT(4), _mask(builder, rest, count), rest
            name = f"llvm.masked.load.{_suffix(rest)}.p0"
            builder.store(_call(builder, name, rest.type, *operands), result)
    return builder.load(result)


@intrinsic(nothing)
def store(builder: Any, vector: Any, pointer: Any, position: Any, count: Any) -> None:
    """`pointer[position : position + count] = vector[:count]`."""
    address = _address(builder, vector, pointer, position)
    with builder.if_else(_is_whole(builder, vector, count)) as (whole, masked):
        with whole:
            builder.store(vector, address, align=4)
        with masked:
            if HAS_AVX512:
                operands = vector, address, _INT(4), _mask(builder, vector, count)
                _call(builder, f"llvm.masked.store.{_suffix(vector)}.p0", ir.VoidType(), *operands)
            else:
                _store_some(builder, vector, builder.gep(pointer, [position]), count)


def _is_whole(builder: Any, vector: Any, count: Any) -> Any:
    """Whether to do without a mask. With AVX-512 a mask is free, and the test is not."""
    if HAS_AVX512:
        return cgutils.false_bit
    return builder.icmp_signed(">=", count, INT(vector.type.count))


def _store_some(builder: Any, vector: Any, address: Any, count: Any) -> None:
    """Store one piece for each bit of `count`. A masked store is far slower on some processors."""
    length = 1 << (vector.type.count - 1).bit_length()
    while (length := length // 2) > 0:
        last = vector.type.count - 1
        lower, upper = (
            builder.shuffle_vector(vector, vector, ir.VectorType(_INT, length)(lanes))
            for lanes in (list(range(length)), [min(length + i, last) for i in range(length)])
        )
        step = builder.and_(count, INT(length))
        has_piece = builder.icmp_signed("!=", step, INT(0))
        with builder.if_then(has_piece):
            builder.store(lower, builder.bitcast(address, lower.type.as_pointer()), align=4)
        vector, address = builder.select(has_piece, upper, lower), builder.gep(address, [step])


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, as one instruction where the processor has it."""
    return _call(builder, f"llvm.fmuladd.{_suffix(a)}", a.type, a, b, c)


multiply_add = intrinsic(first)(_multiply_add)


@intrinsic(first)
def at_least(builder: Any, vector: Any, floor: Any) -> Any:
    """In each lane, the maximum. NaN in `vector` stays."""
    return builder.select(builder.fcmp_ordered("<", vector, floor), floor, vector)


@intrinsic(first)
def if_equal(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a == b else otherwise`."""
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


@intrinsic(first)
def if_beats(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a > b else otherwise`, where NaN is greater than every number."""
    beats = builder.fcmp_unordered(">", a, b)  # true also if either is NaN
    return builder.select(builder.and_(beats, builder.fcmp_ordered("ord", b, b)), then, otherwise)


@intrinsic(lambda vector: Lanes(vector.length, 64))
def widened(builder: Any, vector: Any) -> Any:
    """The lanes as float64."""
    return builder.fpext(vector, ir.VectorType(ir.DoubleType(), vector.type.count))


@intrinsic(lambda vector: Lanes(vector.length))
def narrowed(builder: Any, vector: Any) -> Any:
    """The lanes as float32."""
    return builder.fptrunc(vector, ir.VectorType(_FLOAT, vector.type.count))


@intrinsic(lambda _: types.float32)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, pairwise."""
    name = f"llvm.vector.reduce.fadd.{_suffix(vector)}"
    return _call(builder, name, _FLOAT, _FLOAT(-0.0), vector, fastmath=("reassoc",))


@intrinsic(lambda _: types.int64)
def nonzero_bits(builder: Any, vector: Any) -> Any:
    """An integer whose bit `i` is set if lane `i` is not zero. For up to 64 lanes."""
    flags = builder.fcmp_unordered("!=", vector, vector.type(None))
    return builder.zext(builder.bitcast(flags, ir.IntType(vector.type.count)), INT)


def _define(python_operator: Any, instruction: str) -> None:
    @extending.type_callable(python_operator)  # type: ignore[untyped-decorator]
    def _(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, Lanes) and a == b else None

    @extending.lower_builtin(python_operator, Lanes, Lanes)  # type: ignore[untyped-decorator]
    def _(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


# A tile of a matrix product is a tuple of vectors. These loops over one are written out in full.


@intrinsic(lambda vector, count: types.UniTuple(vector, count.literal_value))
def tile_of(builder: Any, vector: Any, count: Any) -> Any:
    """`(vector,) * count`."""
    return cgutils.pack_array(builder, [vector] * count.constant)


@intrinsic(lambda pointer, _, __, ___, count: types.UniTuple(pointer, count.literal_value))
def rows_of(builder: Any, pointer: Any, table: Any, start: Any, stop: Any, count: Any) -> Any:
    """Pointers to `pointer[table[i]]` for `count` rows from `start`. None goes beyond `stop`."""
    rows = []
    for index in [builder.add(start, INT(i)) for i in range(count.constant)]:
        index = builder.select(builder.icmp_signed("<", index, stop), index, start)
        rows.append(builder.gep(pointer, [builder.load(builder.gep(table, [index]))]))
    return cgutils.pack_array(builder, rows)


@intrinsic(first)
def add_outer_product(builder: Any, tile: Any, rows: Any, position: Any, right: Any) -> Any:
    """`tile[i] + rows[i][position] * right` for each row."""
    sums = cgutils.unpack_tuple(builder, tile)
    for i, row in enumerate(cgutils.unpack_tuple(builder, rows)):
        left = _repeated(builder, builder.load(builder.gep(row, [position])), right.type.count)
        sums[i] = _multiply_add(builder, left, right, sums[i])
    return cgutils.pack_array(builder, sums)


@intrinsic(first)
def add_products(
    builder: Any, tile: Any, lefts: Any, i: Any, rights: Any, j: Any, count: Any
) -> Any:
    """Add `left[i : i + count] * right[j : j + count]` to a vector for each pair of rows."""
    sums = cgutils.unpack_tuple(builder, tile)
    zero, name = sums[0].type(None), f"llvm.masked.load.{_suffix(sums[0])}.p0"

    def vectors(rows: Any, position: Any) -> list[Any]:
        places = [_address(builder, zero, x, position) for x in cgutils.unpack_tuple(builder, rows)]
        lanes = _mask(builder, zero, count)
        return [_call(builder, name, zero.type, place, _INT(4), lanes, zero) for place in places]

    pairs = itertools.product(vectors(lefts, i), vectors(rights, j))
    sums = [_multiply_add(builder, *pair, so_far) for pair, so_far in zip(pairs, sums, strict=True)]
    return cgutils.pack_array(builder, sums)

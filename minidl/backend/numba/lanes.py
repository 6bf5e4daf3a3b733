"""Vectors of float lanes for Numba kernels, which LLVM keeps in SIMD registers.

Numba vectorises long loops by itself, but not a loop over 6 or 16 channels, and it will not keep a
tile of a matrix product in registers. These few operations let a kernel say so outright. Nothing
checks a position. A `count` below the vector's length touches only that many elements.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

from minidl.backend.numba.intrinsics import INT, first, intrinsic, nothing

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
# 64-bit ARM has 32 registers of 4 lanes, which serve as 16 of 8.
WIDTH, REGISTERS = (16, 32) if HAS_AVX512 else (8, 16)
_SINGLES, _DOUBLES = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.DoubleType(), WIDTH)
_INT, _FLOAT = ir.IntType(32), ir.FloatType()


class Lanes(types.Type):  # type: ignore[misc]
    """Some registers of floats of 32 or 64 `bits`. To LLVM they are an array of vectors."""

    def __init__(self, length: int, bits: int = 32) -> None:
        self.length, self.bits = length, bits
        super().__init__(name=f"Lanes({length}, {bits})")


@extending.register_model(Lanes)
class _LanesModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        register = _SINGLES if lanes.bits == 32 else _DOUBLES
        super().__init__(manager, lanes, ir.ArrayType(register, lanes.length // WIDTH))


def _each(builder: Any, function: Callable[..., Any], *vectors: Any) -> Any:
    """`function` of the vectors' first registers, then of their second, and so on."""
    registers = [cgutils.unpack_tuple(builder, vector) for vector in vectors]
    return cgutils.pack_array(builder, list(map(function, *registers)))


def _places(builder: Any, vector: Any, pointer: Any, position: Any) -> Any:
    """A pointer for each register of `vector`, from `pointer[position]` on."""
    register = vector.type.element
    if pointer.type.pointee != register.element:
        raise TypeError(f"cannot hold {pointer.type.pointee} in lanes of {register.element}")
    start = builder.bitcast(builder.gep(pointer, [position]), register.as_pointer())
    return [builder.gep(start, [INT(i)]) for i in range(vector.type.count)]


def repeated(builder: Any, value: Any) -> Any:
    """One register with `value` in every lane."""
    register = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _INT(0))
    return builder.shuffle_vector(register, register, ir.VectorType(_INT, WIDTH)(None))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Call one of LLVM's functions. `{}` in its name stands for the type of register."""
    register = next(x.type for x in arguments[::-1] if x.type in (_SINGLES, _DOUBLES))
    name = "llvm." + name.format(f"v{WIDTH}{register.element.intrinsic_name}")
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def _masks(builder: Any, vector: Any, count: Any) -> list[Any]:
    """For each register, which of its lanes are among the vector's first `count`."""
    length = INT(vector.type.count * WIDTH)
    count = builder.select(builder.icmp_signed("<", count, length), count, length)
    counts = repeated(builder, builder.trunc(count, _INT))
    numbers = [list(range(i, i + WIDTH)) for i in range(0, length.constant, WIDTH)]
    return [builder.icmp_signed("<", counts.type(lanes), counts) for lanes in numbers]


def _is_whole(builder: Any, vector: Any, count: Any) -> Any:
    """Whether to do without masks. Some processors do not fetch ahead of a masked load."""
    return builder.icmp_signed(">=", count, INT(vector.type.count * WIDTH))


# Memory


def _load_all(builder: Any, like: Any, pointer: Any, position: Any) -> Any:
    """A vector as long as `like`, from `pointer[position]` on."""
    places = _places(builder, like, pointer, position)
    return cgutils.pack_array(builder, [builder.load(place, align=4) for place in places])


def _store_all(builder: Any, vector: Any, pointer: Any, position: Any) -> None:
    """All lanes of `vector`, to `pointer[position]` and on."""
    for i, place in enumerate(_places(builder, vector, pointer, position)):
        builder.store(builder.extract_value(vector, i), place, align=4)


def emit_load(builder: Any, rest: Any, pointer: Any, position: Any, count: Any) -> Any:
    """`pointer[position : position + count]`, with the lanes of `rest` beyond `count`."""
    result = cgutils.alloca_once(builder, rest.type)
    with builder.if_else(_is_whole(builder, rest, count)) as (whole, masked):
        with whole:
            builder.store(_load_all(builder, rest, pointer, position), result)
        with masked:
            places, masks = _places(builder, rest, pointer, position), _masks(builder, rest, count)
            registers = [
                call_llvm(builder, "masked.load.{}.p0", x.type, places[i], _INT(4), masks[i], x)
                for i, x in enumerate(cgutils.unpack_tuple(builder, rest))
            ]
            builder.store(cgutils.pack_array(builder, registers), result)
    return builder.load(result)


@intrinsic(nothing)
def store(builder: Any, vector: Any, pointer: Any, position: Any, count: Any) -> None:
    """`pointer[position : position + count] = vector[:count]`."""
    registers = cgutils.unpack_tuple(builder, vector)
    places = _places(builder, vector, pointer, position)
    with builder.if_else(_is_whole(builder, vector, count)) as (whole, masked):
        with whole:
            _store_all(builder, vector, pointer, position)
        with masked:
            for i, mask in enumerate(_masks(builder, vector, count)):
                if HAS_AVX512:
                    arguments = registers[i], places[i], _INT(4), mask
                    call_llvm(builder, "masked.store.{}.p0", ir.VoidType(), *arguments)
                else:
                    rest = builder.sub(count, INT(i * WIDTH))
                    _store_some(builder, registers[i], places[i], rest)


def _store_some(builder: Any, register: Any, place: Any, count: Any) -> None:
    """Store the lanes in halves, quarters and so on. On some processors a masked store is slow."""
    place, length = builder.bitcast(place, register.type.element.as_pointer()), WIDTH
    while length:
        fits = builder.icmp_signed(">=", count, INT(length))
        piece, rest = (
            builder.shuffle_vector(register, register, ir.VectorType(_INT, len(lanes))(lanes))
            for lanes in (list(range(length)), [(i + length) % WIDTH for i in range(WIDTH)])
        )
        with builder.if_then(fits):
            builder.store(piece, builder.bitcast(place, piece.type.as_pointer()), align=4)
        step = builder.select(fits, INT(length), INT(0))
        register, place = builder.select(fits, rest, register), builder.gep(place, [step])
        count = builder.sub(count, builder.select(fits, count, INT(0)) if length == WIDTH else step)
        length //= 2


load_all, load = intrinsic(first)(_load_all), intrinsic(first)(emit_load)
store_all = intrinsic(nothing)(_store_all)


@intrinsic(nothing)
def transpose(builder: Any, square: Any) -> None:
    """Of `WIDTH` rows of `WIDTH` floats, in place: shuffle the halves like cards, repeatedly."""
    square, half = builder.bitcast(square, _SINGLES.as_pointer()), WIDTH // 2
    places = [builder.gep(square, [INT(i)]) for i in range(WIDTH)]
    rows = list(map(builder.load, places))
    cards = [i // 2 + i % 2 * WIDTH for i in range(2 * WIDTH)]
    sides = [ir.VectorType(_INT, WIDTH)(lanes) for lanes in (cards[:WIDTH], cards[WIDTH:])]
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(*rows[i::half], side) for i in range(half) for side in sides]
    for row, place in zip(rows, places, strict=True):
        builder.store(row, place)


# Arithmetic


@intrinsic(lambda length: Lanes(length.literal_value))
def zeros(builder: Any, length: Any) -> Any:
    """A constant number of lanes: a multiple of `WIDTH`."""
    return ir.ArrayType(_SINGLES, length.constant // WIDTH)(None)


def _filled(builder: Any, like: Any, value: Any) -> Any:
    """A float32 `value` in every lane of a vector as long as `like`."""
    return cgutils.pack_array(builder, [repeated(builder, value)] * like.type.count)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, as one instruction where the processor has it."""
    return _each(builder, lambda *x: call_llvm(builder, "fmuladd.{}", x[0].type, *x), a, b, c)


filled, multiply_add = intrinsic(first)(_filled), intrinsic(first)(_multiply_add)


@intrinsic(first)
def floor_of(builder: Any, like: Any, has_relu: Any) -> Any:
    """The least that a result may be: zero behind a ReLU, and otherwise minus infinity."""
    is_set = builder.icmp_signed("!=", has_relu, has_relu.type(0))
    return _filled(builder, like, builder.select(is_set, _FLOAT(0), _FLOAT(float("-inf"))))


@intrinsic(first)
def at_least(builder: Any, x: Any, low: Any) -> Any:
    """In each lane, the maximum. NaN in `x` stays."""
    is_less = functools.partial(builder.fcmp_ordered, "<")
    return _each(builder, lambda a, b: builder.select(is_less(a, b), b, a), x, low)


@intrinsic(first)
def if_equal(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a == b else otherwise`."""
    are_equal = _each(builder, functools.partial(builder.fcmp_ordered, "=="), a, b)
    return _each(builder, builder.select, are_equal, then, otherwise)


@intrinsic(first)
def if_beats(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a > b else otherwise`, where NaN is greater than every number."""

    def choose(a: Any, b: Any, *options: Any) -> Any:
        beats = builder.fcmp_unordered(">", a, b)  # true also if either is NaN
        return builder.select(builder.and_(beats, builder.fcmp_ordered("ord", b, b)), *options)

    return _each(builder, choose, a, b, then, otherwise)


@intrinsic(lambda vector: Lanes(vector.length, 64))
def widened(builder: Any, vector: Any) -> Any:
    """The lanes as float64."""
    return _each(builder, lambda register: builder.fpext(register, _DOUBLES), vector)


@intrinsic(lambda vector: Lanes(vector.length))
def narrowed(builder: Any, vector: Any) -> Any:
    """The lanes as float32."""
    return _each(builder, lambda register: builder.fptrunc(register, _SINGLES), vector)


@intrinsic(lambda _: types.float32)
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, pairwise."""
    sums = functools.reduce(builder.fadd, cgutils.unpack_tuple(builder, vector))
    name = "vector.reduce.fadd.{}"
    return call_llvm(builder, name, _FLOAT, _FLOAT(-0.0), sums, fastmath=("reassoc",))


@intrinsic(lambda _: types.int64)
def nonzero_bits(builder: Any, vector: Any) -> Any:
    """An integer whose bit `i` is set if lane `i` is not zero. For up to 64 lanes."""
    bits = INT(0)
    for i, register in enumerate(cgutils.unpack_tuple(builder, vector)):
        is_set = builder.fcmp_unordered("!=", register, _SINGLES(None))
        flags = builder.bitcast(is_set, ir.IntType(WIDTH))
        bits = builder.or_(bits, builder.shl(builder.zext(flags, INT), INT(i * WIDTH)))
    return bits


def _define(python_operator: Any, instruction: str) -> None:
    def result_type(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, Lanes) and a == b else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _each(builder, getattr(builder, instruction), *arguments)

    extending.type_callable(python_operator)(result_type)
    extending.lower_builtin(python_operator, Lanes, Lanes)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")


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

    def add(sums: Any, row: Any) -> Any:
        left = _filled(builder, right, builder.load(builder.gep(row, [position])))
        return _multiply_add(builder, left, right, sums)

    return _each(builder, add, tile, rows)


@intrinsic(first)
def add_products(
    builder: Any, tile: Any, lefts: Any, i: Any, rights: Any, j: Any, count: Any
) -> Any:
    """Add `left[i : i + count] * right[j : j + count]` to a vector for each pair of rows."""

    def loaded(rows: Any, position: Any) -> list[Any]:
        zero, rows = tile.type.element(None), cgutils.unpack_tuple(builder, rows)
        return [emit_load(builder, zero, row, position, count) for row in rows]

    factors = itertools.product(loaded(lefts, i), loaded(rights, j))
    pairs = zip(factors, cgutils.unpack_tuple(builder, tile), strict=True)
    sums = [_multiply_add(builder, left, right, total) for (left, right), total in pairs]
    return cgutils.pack_array(builder, sums)

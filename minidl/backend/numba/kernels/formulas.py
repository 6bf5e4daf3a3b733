"""The kernel of any function of each element, made from its formula.

The formula runs once on symbols, which gives its code: a line for each operation. Its numbers go
into a table, so that a new slope needs no new kernel.
"""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minidl.backend.numba.intrinsics import INT, intrinsic
from minidl.backend.numba.jit import Floats, Ints, Kernel
from minidl.backend.numba.lanes import WIDTH, call_llvm, emit_load, repeated, store, zeros
from minidl.backend.symbols import Symbol, operation
from minidl.core.formulas import Math, erf_by_exp, sigmoid_by_exp

MOST_OPERANDS, MOST_FORMULAS, LOOPS = 8, 12, 4
Loops = tuple[int, int, int, int, Floats]  # four lengths, and then the formula's numbers
Arrays = tuple[Ints, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats]
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's lowest bits
_BITS = ir.VectorType(ir.IntType(32), WIDTH)
_COMPARISONS = {"Greater": ">", "GreaterOrEqual": ">=", "Equal": "=="}

where, at_least, equal = map(operation, ["Where", "GreaterOrEqual", "Equal"])


def write_code(function: Callable[..., Any], count: int = 1) -> tuple[str, list[float]]:
    """The lines of a `function` of `count` operands, and its numbers.

    In a line, "c0" is the first number. The operands and then the lines count from "0".
    """
    lines: list[str] = []
    numbers: list[float] = []

    def name_of(operand: str | float) -> str:
        if isinstance(operand, str):
            return operand
        numbers.append(operand)
        return f"c{len(numbers) - 1}"

    def emit(name: str, *operands: str | float) -> str:
        lines.append(" ".join([name, *map(name_of, operands)]))
        return str(count + len(lines) - 1)

    function(*[Symbol(str(i), emit) for i in range(count)])
    return "\n".join(lines), numbers


@cache
def formula(code: str, kinds: str) -> Kernel:
    """The kernel for `code`. In `kinds`, each operand has its innermost step: "1" or "0"."""
    lanes = WIDTH * (2 if code.count("\n") > 12 else 1)  # each operation waits for the one before

    def formula(loops: Loops, arrays: Arrays) -> None:
        """The `arrays` are a table of steps in the three outer loops, the result, the operands."""
        blocks, planes, rows, length, numbers = loops
        zero, steps = zeros(lanes), read_steps(arrays[0], kinds)
        for i in range(blocks):
            for j in range(planes):
                for k in range(rows):
                    starts = moved(arrays[1:], steps, (i, j, k))
                    for p in range(0, length, lanes):
                        operands = load_operands(zero, starts, p, length - p, kinds)
                        store(run_code(operands, numbers, code), starts[0], p, length - p)

    return formula


@intrinsic(lambda _, kinds: types.UniTuple(types.int64, 3 + 3 * len(kinds.literal_value)))
def read_steps(builder: Any, table: Any, kinds: str) -> Any:
    """The steps as a tuple, which can stay in registers."""
    places = [builder.gep(table, [INT(i)]) for i in range(3 + 3 * len(kinds))]
    return cgutils.pack_array(builder, list(map(builder.load, places)))


@intrinsic(lambda arrays, *_: arrays)
def moved(builder: Any, arrays: Any, steps: Any, indices: Any) -> Any:
    """Each array's pointer, moved by its three steps times the three indices."""
    arrays, steps, indices = (cgutils.unpack_tuple(builder, x) for x in (arrays, steps, indices))
    for i, step in enumerate(steps):
        arrays[i // 3] = builder.gep(arrays[i // 3], [builder.mul(step, indices[i % 3])])
    return cgutils.pack_array(builder, arrays)


@intrinsic(lambda zero, *others: types.UniTuple(zero, len(others[-1].literal_value)))
def load_operands(builder: Any, zero: Any, starts: Any, at: Any, count: Any, kinds: str) -> Any:
    """A vector of each operand. One that does not step has one number in every lane."""
    vectors = [
        emit_load(builder, zero, start, at, count)
        if kind == "1"
        else cgutils.pack_array(builder, [repeated(builder, builder.load(start))] * zero.type.count)
        for start, kind in zip(cgutils.unpack_tuple(builder, starts)[1:], kinds, strict=False)
    ]
    return cgutils.pack_array(builder, vectors)


@intrinsic(lambda operands, *_: operands.dtype)
def run_code(builder: Any, operands: Any, numbers: Any, code: str) -> Any:
    """The result of the last line of `code`, for a tuple of vectors."""

    def run(*registers: Any) -> Any:
        results = list(registers)

        def value_of(name: str) -> Any:
            if name[0] == "c":
                return repeated(builder, builder.load(builder.gep(numbers, [INT(int(name[1:]))])))
            return results[int(name)]

        for name, *names in map(str.split, code.splitlines()):
            results.append(_instruction(builder, name, *map(value_of, names)))
        return results[-1]

    vectors = [cgutils.unpack_tuple(builder, x) for x in cgutils.unpack_tuple(builder, operands)]
    return cgutils.pack_array(builder, list(map(run, *vectors)))


def _instruction(builder: Any, name: str, a: Any, *others: Any) -> Any:
    match name:
        case "Add" | "Sub" | "Mul" | "Div":
            return getattr(builder, f"f{name.lower()}")(a, *others, flags=("contract",))
        case "RoundedMul":  # which never merges with an addition
            return builder.fmul(a, *others)
        case "Neg":
            return builder.fneg(a)
        case "Abs" | "Sqrt":
            return call_llvm(builder, "fabs.{}" if name == "Abs" else "sqrt.{}", a.type, a)
        case "Where":
            return builder.select(a, *others)
        case "Clip":  # in which NaN stays
            for comparison, limit in zip("<>", others, strict=True):
                a = builder.select(builder.fcmp_ordered(comparison, a, limit), limit, a)
            return a
        case "PowerOfTwo":  # of the integer in the lowest bits, which becomes the exponent
            biased = builder.add(builder.bitcast(a, _BITS), _BITS([127] * WIDTH))
            return builder.bitcast(builder.shl(biased, _BITS([23] * WIDTH)), a.type)
        case "Exponent":  # with its bias of 127
            bits = builder.lshr(builder.bitcast(a, _BITS), _BITS([23] * WIDTH))
            return builder.sitofp(bits, a.type)
    return builder.fcmp_ordered(_COMPARISONS[name], a, *others)


# The functions that a processor lacks, from those that it has


def exp(x: Any) -> Any:
    """`2**n * exp(rest)`, with a `rest` so small that its Taylor series is short."""
    x = x.clip(-88, 89)  # where 2**n becomes zero, and infinity
    rounded = x * math.log2(math.e) + _ROUNDER
    n = rounded - _ROUNDER
    exact_part = 355 / 512  # of log(2). With so few bits, its product with n is not rounded
    rest = x - n * exact_part - n * (math.log(2) - exact_part)
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(8)])
    return series * operation("PowerOfTwo")(rounded)


def log(x: Any) -> Any:
    """`n * log(2) + log(x / 2**n)`, with an `n` that brings the quotient close to 1."""
    n = (operation("Exponent")(x * 2**24 * math.sqrt(2)) - 151).clip(-150, 0)  # for tiny numbers
    n = n + (operation("Exponent")(x * math.sqrt(0.5)) - 126).clip(0, 128)
    half = n * 0.5 + _ROUNDER - _ROUNDER  # as 2**-n itself may be out of range
    first, second = (operation("PowerOfTwo")(_ROUNDER - k) for k in (half, n - half))
    finite = n * math.log(2) + _log1p(x * first * second - 1)
    others = where(equal(x, 0), -math.inf, math.nan)
    return where(x > 0, where(equal(x, math.inf), x, finite), others)


def tanh(x: Any) -> Any:
    """Close to zero the formula would cancel, so there it is a Taylor series."""
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(at_least(0.35, abs(x)), series, 1 - 2 / (1 + exp(x + x)))


def _log1p(x: Any) -> Any:
    """`2 * atanh(x / (2 + x))` as a series, for `x` from -0.5 to 1."""
    s = x / (2 + x)
    return s * _polynomial(s * s, [2 / k for k in range(1, 15, 2)])


def _polynomial(x: Any, coefficients: list[float]) -> Any:
    return reduce(lambda total, c: total * x + c, reversed(coefficients))


MATH = Math(exp, _log1p, partial(erf_by_exp, exp), partial(sigmoid_by_exp, exp), where)

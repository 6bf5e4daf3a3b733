"""The kernel of an activation, made from its formula.

The formula runs once on symbols, which gives its code: a line for each operation. Its numbers go
into a table, so that a new slope needs no new kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from minidl.backend.numba.intrinsics import INT, first, intrinsic, is_given
from minidl.backend.numba.jit import Floats, Kernel
from minidl.backend.numba.lanes import WIDTH, load, repeated, store, zeros
from minidl.backend.symbols import operation, record
from minidl.core.formulas import Math, erf_by_exp, sigmoid_by_exp

LANES = 2 * WIDTH  # two registers at a time, since each operation waits for the one before
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's lowest bits
_BITS = ir.VectorType(ir.IntType(32), WIDTH)


def write_code(function: Callable[[Math, Any], Any]) -> tuple[str, list[float]]:
    """The lines of `function`, and its numbers. Operands are "x", numbers "c0" and lines "0"."""
    numbers: list[float] = []

    def name_of(operand: str | float) -> str:
        if isinstance(operand, str):
            return operand
        numbers.append(operand)
        return f"c{len(numbers) - 1}"

    erf, sigmoid = functools.partial(erf_by_exp, _exp), functools.partial(sigmoid_by_exp, _exp)
    lines = record(
        functools.partial(function, Math(_exp, _log1p, erf, sigmoid, operation("Where")))
    )
    code = [" ".join([name, *map(name_of, operands)]) for name, operands in lines]
    return "\n".join(code), numbers


@functools.cache
def formula(code: str) -> Kernel:
    """The kernel for `code`."""

    def formula(count: int, numbers: Floats, x: Floats, factor: Floats, out: Floats) -> None:
        """`out = code(x)`, times `factor` if that is given."""
        zero = zeros(LANES)
        for i in range(0, count, LANES):
            value = run_code(load(zero, x, i, count - i), numbers, code)
            if is_given(factor):
                value = value * load(zero, factor, i, count - i)
            store(value, out, i, count - i)

    return formula


def _exp(x: Any) -> Any:
    """`2**n * exp(rest)`, with a `rest` so small that its Taylor series is short."""
    x = x.clip(-88, 89)  # where 2**n becomes zero, and infinity
    rounded = x * math.log2(math.e) + _ROUNDER
    n = rounded - _ROUNDER
    exact_part = 355 / 512  # of log(2). With so few bits, its product with n is not rounded
    rest = x - n * exact_part - n * (math.log(2) - exact_part)
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(8)])
    return series * operation("PowerOfTwo")(rounded)


def _log1p(x: Any) -> Any:
    """`2 * atanh(x / (2 + x))` as a series, for `x` from 0 to 1."""
    s = x / (2 + x)
    return s * _polynomial(s * s, [2 / k for k in range(1, 15, 2)])


def _polynomial(x: Any, coefficients: list[float]) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


@intrinsic(first)
def run_code(builder: Any, vector: Any, numbers: Any, code: str) -> Any:
    """The result of the last line of `code`, for `x = vector`."""

    def run(x: Any) -> Any:
        results: list[Any] = []

        def value_of(name: str) -> Any:
            if name[0] == "c":
                return repeated(builder, builder.load(builder.gep(numbers, [INT(int(name[1:]))])))
            return x if name == "x" else results[int(name)]

        for name, *operands in map(str.split, code.splitlines()):
            results.append(_instruction(builder, name, *map(value_of, operands)))
        return results[-1]

    return cgutils.pack_array(builder, [run(x) for x in cgutils.unpack_tuple(builder, vector)])


def _instruction(builder: Any, name: str, a: Any, *others: Any) -> Any:
    match name:
        case "Add" | "Sub" | "Mul" | "Div":
            return getattr(builder, f"f{name.lower()}")(a, *others, flags=("contract",))
        case "Neg":
            return builder.fneg(a)
        case "Abs":
            bits = builder.and_(builder.bitcast(a, _BITS), _BITS([2**31 - 1] * WIDTH))
            return builder.bitcast(bits, a.type)
        case "Greater":
            return builder.fcmp_ordered(">", a, *others)
        case "Where":
            return builder.select(a, *others)
        case "Clip":  # in which NaN stays
            for comparison, limit in zip("<>", others, strict=True):
                a = builder.select(builder.fcmp_ordered(comparison, a, limit), limit, a)
            return a
        case "PowerOfTwo":  # of the integer in the lowest bits, which becomes the exponent
            biased = builder.add(builder.bitcast(a, _BITS), _BITS([127] * WIDTH))
            return builder.bitcast(builder.shl(biased, _BITS([23] * WIDTH)), a.type)
    raise ValueError(f"no instruction for {name}")

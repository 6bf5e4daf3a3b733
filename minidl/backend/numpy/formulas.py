"""An activation's formula as NumPy calls that write into a few reused arrays.

Left to itself, NumPy would ask the system for new memory at each operation.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.backend.base import Backend
from minidl.backend.cpu.memory import empty
from minidl.backend.numpy.blocks import in_threads
from minidl.backend.symbols import Line, operation, record
from minidl.core import Array
from minidl.core.formulas import Formula, Math, erf_by_exp, sigmoid_by_exp

# Each takes its operands, and `out`. A comparison gives ones and zeros.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Greater": np.greater,
    "Clip": np.ndarray.clip,
    "Exp": np.exp,
    "Log1p": np.log1p,
    "Erf": lambda x, out: np.copyto(out, Backend().erf(x)),
    "Where": lambda mask, a, b, out: np.copyto(out, _where(mask, a, b)),
}


def _where(mask: Array, a: Any, b: Any) -> Array:
    """`Symbol.astype` asks for ones and zeros, which a mask here already holds."""
    is_cast = isinstance(a, float) and isinstance(b, float) and (a, b) == (1, 0)
    return mask if is_cast else np.where(mask, a, b)


def activation(formula: Formula, x: Array, out: Array) -> None:
    """Fill a flat `out` with the formula's values."""
    code = _code(formula, "value", x.dtype)
    in_threads(lambda part: _run(code, x[part], out[part]), len(x), x.itemsize)


def activation_grad(formula: Formula, grad: Array, x: Array, out: Array) -> None:
    """Fill a flat `out` with `grad` times the formula's derivative."""
    code = _code(formula, "derivative", x.dtype)

    def block(part: slice) -> None:
        _run(code, x[part], out[part])
        out[part] *= grad[part]

    in_threads(block, len(x), x.itemsize)


def _run(code: list[tuple[Line, int]], x: Array, out: Array) -> None:
    registers = [out, *empty((max(register for _, register in code), len(x)), x.dtype)]
    values: dict[str | float, Array] = {"x": x}
    with np.errstate(over="ignore"):  # an overflow in the sigmoid rightly gives zero
        for number, ((name, operands), register) in enumerate(code):
            _FUNCTIONS[name](
                *[values.get(each, each) for each in operands], out=registers[register]
            )
            values[str(number)] = registers[register]


@functools.lru_cache(maxsize=64)
def _code(formula: Formula, method: str, dtype: Any) -> list[tuple[Line, int]]:
    """Each line with the register that takes its result. The last line's is register 0."""
    exp = operation("Exp")
    erf = operation("Erf") if dtype == np.float64 else functools.partial(erf_by_exp, exp)
    sigmoid = functools.partial(sigmoid_by_exp, exp)
    math = Math(exp, operation("Log1p"), erf, sigmoid, operation("Where"))
    lines = record(functools.partial(getattr(formula, method), math))

    # Going backwards, a value needs a register from its last use until the line that makes it.
    live: dict[str | float, int] = {str(len(lines) - 1): 0}
    code = []
    for number, line in reversed(list(enumerate(lines))):
        code.append((line, live.pop(str(number))))
        for operand in line.operands:
            if isinstance(operand, str) and operand != "x" and operand not in live:
                live[operand] = min(set(range(len(live) + 1)) - set(live.values()))
    return code[::-1]

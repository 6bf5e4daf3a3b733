"""Runs a formula on symbols, to turn it into machine code or ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

# `emit(name, *operands)` writes down one operation, and returns what stands for its result. An
# operand is an earlier result, or a float.
Emit: TypeAlias = Callable[..., Any]


def operation(name: str, is_reflected: bool = False) -> Callable[..., Symbol]:
    """A function of symbols and numbers, which emits `name`."""

    def call(*operands: Any) -> Symbol:
        emit = next(x.emit for x in operands if isinstance(x, Symbol))
        values = [x.value if isinstance(x, Symbol) else float(x) for x in operands]
        return Symbol(emit(name, *(values[::-1] if is_reflected else values)), emit)

    return call


class Symbol:
    """Stands for an array of floats. The operations have ONNX's names."""

    dtype = float

    def __init__(self, value: Any, emit: Emit) -> None:
        self.value, self.emit = value, emit

    __add__ = __radd__ = operation("Add")
    __mul__ = __rmul__ = operation("Mul")
    __sub__, __rsub__ = operation("Sub"), operation("Sub", is_reflected=True)
    __truediv__, __rtruediv__ = operation("Div"), operation("Div", is_reflected=True)
    __neg__, __abs__ = operation("Neg"), operation("Abs")
    __gt__, clip = operation("Greater"), operation("Clip")

    def astype(self, dtype: Any) -> Symbol:
        """A comparison as ones and zeros."""
        return operation("Where")(self, 1, 0)

# mypy: disable-error-code="misc"
"""The rules for changing a Tensor in place, which keep the gradients right."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.backend import Array
from minidl.tape import grad_mode, observers, versions
from minidl.tape.validation import check_devices

if TYPE_CHECKING:
    from minidl.tensor import Operand, Tensor


class InPlace:
    """The part of Tensor that writes."""

    _data: Array

    def __setitem__(self: Tensor, key: Any, value: Operand) -> None:
        value = self._operand(value)
        if grad_mode.state.is_enabled and (self._requires_grad or value._requires_grad):
            raise RuntimeError(
                "x[...] = value cannot go on the tape. Use minidl.where or minidl.concatenate to "
                "keep the gradient, or write under minidl.no_grad()"
            )
        check_devices("x[...] = value", [self, value])
        self.backend.assign(self.data, self._key(key), value._data)
        self.note_write()

    def __iadd__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.add, other)

    def __isub__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.sub, other)

    def __imul__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.mul, other)

    def __itruediv__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.truediv, other)

    def __ifloordiv__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.floordiv, other)

    def __imod__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.mod, other)

    def __ipow__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.pow, other)

    def _update(
        self: Tensor, operation: Callable[[Tensor, Operand], Tensor], other: Operand
    ) -> Tensor:
        if grad_mode.state.is_enabled and self.node is self:
            raise RuntimeError(
                "a leaf that requires a gradient can be changed in place only under "
                "minidl.no_grad(). To keep the gradient, write x = x + y"
            )
        result = operation(self, other)
        if self.record or result.record:  # the tape needs both the old and the new value
            return result
        if result.shape != self.shape:
            raise ValueError(f"an in-place update cannot turn shape {self.shape} to {result.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"an in-place update cannot store {result.dtype} in {self.dtype}. Write x = x + y"
            )
        observers.access(self, result)
        self._data[...] = result._data
        self.note_write()
        return self

    def adopt(self: Tensor, array: Array) -> None:
        """Hold `array` from now on, without a copy. It may be of another dtype or device."""
        if array is not self._data:
            self._data = array
            self.note_write()

    def note_write(self: Tensor) -> None:
        """Call this after writing into `.data`, so that a pending backward pass notices."""
        versions.note_write(self._data)
        self.backend.note_write(self._data)

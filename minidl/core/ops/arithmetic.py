"""Ops on two or three operands, which broadcast, and the matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.core.engine import Op
from minidl.core.kernels import Array
from minidl.core.ops.elementwise import Elementwise

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


class Add(Elementwise):
    saves = "nothing"

    def forward(self, a: Array, b: Array) -> Array:
        return a + b

    def backward(self, grad: Tensor) -> Any:
        return grad, grad


class Subtract(Elementwise):
    saves = "nothing"

    def forward(self, a: Array, b: Array) -> Array:
        return a - b

    def backward(self, grad: Tensor) -> Any:
        return grad, lambda: -grad


class Multiply(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        return a * b

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        return lambda: grad * b, lambda: grad * a


class Divide(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        return a / b

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        return lambda: grad / b, lambda: -grad * (a / b) / b


class FloorDivide(Elementwise):
    saves = "nothing"

    def forward(self, a: Array, b: Array) -> Array:
        return a // b

    def backward(self, grad: Tensor) -> Any:
        return grad * 0, grad * 0  # a staircase is flat wherever it has a derivative at all


class Remainder(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        return a % b

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        return grad, lambda: -grad * (a // b)


class Power(Elementwise):
    def forward(self, base: Array, exponent: Array) -> Array:
        if exponent.dtype.kind == "i" and not self.backend.all_within(exponent, 0, math.inf):
            raise ValueError("Integers to negative integer powers are not allowed. Use floats")
        return base**exponent

    def backward(self, grad: Tensor, base: Tensor, exponent: Tensor) -> Any:
        # At a base of zero, each formula would multiply zero by infinity where the derivative is 0.
        return (
            lambda: (
                grad * exponent * base.where((base != 0) | (exponent != 0), 1) ** (exponent - 1)
            ),
            lambda: grad * base**exponent * base.where(base != 0, 1).log(),
        )


class Maximum(Elementwise):
    def forward(self, a: Array, b: Array) -> Array:
        return self.xp.maximum(a, b)

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        split = grad.where(a != b, grad / 2)  # a tie splits the gradient
        return lambda: split.where(~(a < b), 0), lambda: split.where(~(b < a), 0)


class Minimum(Maximum):
    def forward(self, a: Array, b: Array) -> Array:
        return self.xp.minimum(a, b)

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        return super().backward(grad, b, a)  # `a` is the minimum where `b` is the maximum


class Where(Elementwise):
    def forward(self, a: Array, b: Array, condition: Array) -> Array:
        return self.xp.where(condition, a, b)

    def backward(self, grad: Tensor, a: Tensor, b: Tensor, condition: Tensor) -> Any:
        return lambda: grad.where(condition, 0), lambda: grad.where(~condition, 0), None


@dataclass(eq=False)
class Logic(Elementwise):
    """A comparison or a bitwise function, by its NumPy name. Only floats have gradients."""

    function: str

    def forward(self, *operands: Array) -> Array:
        return getattr(self.xp, self.function)(*operands)


class MatMul(Op):
    """`(..., n, k) @ (..., k, m)`."""

    def forward(self, a: Array, b: Array) -> Array:
        return self.backend.matmul(a, b)

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        return lambda: grad @ b.swapaxes(-1, -2), lambda: a.swapaxes(-1, -2) @ grad


class Linear(Op):
    """`x @ weight.T + bias` for `(N, inputs)`, `(outputs, inputs)` and perhaps `(outputs,)`."""

    def forward(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return self.backend.linear(x, weight, bias)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        return lambda: grad @ weight, lambda: grad.T @ x, *[lambda: grad.sum(0) for _ in bias]

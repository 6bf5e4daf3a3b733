"""The matrix product, and the dense layer's product with its bias."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minidl.backend import Array
from minidl.tape import Op

if TYPE_CHECKING:
    from minidl.tensor import Tensor


class MatMul(Op):
    """`(..., n, k) @ (..., k, m)`."""

    def forward(self, a: Array, b: Array) -> Array:
        return self.backend.matmul(a, b)

    def backward(self, grad: Tensor, a: Tensor, b: Tensor) -> Any:
        return lambda: grad @ b.swapaxes(-1, -2), lambda: a.swapaxes(-1, -2) @ grad


class Linear(Op):
    """`x @ weight.T + bias` for `(N, inputs)`, `(outputs, inputs)` and perhaps `(outputs,)`."""

    def forward(self, x: Array, weight: Array, *bias: Array) -> Array:
        y = self.backend.matmul(x, weight.T)
        return y + bias[0] if bias else y

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        return lambda: grad @ weight, lambda: grad.T @ x, *[lambda: grad.sum(0) for _ in bias]

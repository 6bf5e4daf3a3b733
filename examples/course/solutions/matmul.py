"""Solution 8: the matrix product, as an Op."""

import minidl
from minidl import Tensor
from minidl.backend import Array


class MatMul(minidl.Op):
    def forward(self, x: Array, w: Array) -> Array:
        """`(N, K)` times `(K, F)` gives `(N, F)`."""
        return x @ w

    def backward(self, grad: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients `(N, K)` for `x` and `(K, F)` for `w`, from `grad`, `(N, F)`."""
        return grad @ w.T, x.T @ grad

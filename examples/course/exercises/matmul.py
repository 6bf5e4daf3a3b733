"""Exercise 8: the matrix product, as an Op.

Check it with: python examples/course/check.py matmul
"""

import minidl
from minidl import Tensor
from minidl.backend import Array


class MatMul(minidl.Op):
    def forward(self, x: Array, w: Array) -> Array:
        """`(N, K)` times `(K, F)` gives `(N, F)`."""
        raise NotImplementedError

    def backward(self, grad: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients `(N, K)` for `x` and `(K, F)` for `w`, from `grad`, `(N, F)`."""
        raise NotImplementedError

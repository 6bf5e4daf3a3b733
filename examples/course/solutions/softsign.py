"""Solution 1: an activation function, as an Op."""

import minidl
from minidl import Tensor
from minidl.backend import Array


class Softsign(minidl.Op):
    def forward(self, x: Array) -> Array:
        """`x / (1 + |x|)`. Here `x` is a NumPy array, which must not change."""
        return x / (1 + abs(x))

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        """The gradient for `x`, given `grad`, the gradient for the result. All are Tensors."""
        return grad / (1 + abs(x)) ** 2

"""Exercise 2: an Op that undoes its own broadcasting.

Check it with: python examples/course/check.py scale
"""

import minidl
from minidl import Tensor
from minidl.backend import Array


class Scale(minidl.Op):
    def forward(self, x: Array, gain: Array) -> Array:
        """`x * gain`. Either may be broadcast."""
        raise NotImplementedError

    def backward(self, grad: Tensor, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients for `x` and for `gain`, each in exactly the shape of its input."""
        raise NotImplementedError


def sum_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum `grad` over every axis along which an input of `shape` was repeated."""
    raise NotImplementedError

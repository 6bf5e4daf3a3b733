"""Solution 2: an Op that undoes its own broadcasting."""

import minidl
from minidl import Tensor
from minidl.backend import Array


class Scale(minidl.Op):
    def forward(self, x: Array, gain: Array) -> Array:
        """`x * gain`. Either may be broadcast."""
        return x * gain

    def backward(self, grad: Tensor, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients for `x` and for `gain`, each in exactly the shape of its input."""
        return sum_to(grad * gain, x.shape), sum_to(grad * x, gain.shape)


def sum_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum `grad` over every axis along which an input of `shape` was repeated."""
    aligned = (1,) * (grad.ndim - len(shape)) + shape  # shapes line up on the right
    repeated = [axis for axis, length in enumerate(aligned) if length == 1]
    return grad.sum(repeated).reshape(shape)

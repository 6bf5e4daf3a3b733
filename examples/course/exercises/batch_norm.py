"""Exercise 10: the heart of BatchNorm, as an Op.

Check it with: python examples/course/check.py batch_norm
"""

import minidl
from minidl import Tensor
from minidl.backend import Array

AXES, EPS = (0, 2, 3), 1e-5


class Normalise(minidl.Op):
    def forward(self, x: Array) -> Array:
        """`(x - mean) / sqrt(variance + EPS)`, for each channel of `(N, C, H, W)`."""
        raise NotImplementedError

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        """The gradient for `x`, on which the mean and the variance depend too."""
        raise NotImplementedError

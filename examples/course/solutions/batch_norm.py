"""Solution 10: the heart of BatchNorm, as an Op."""

import minidl
from minidl import Tensor
from minidl.backend import Array

AXES, EPS = (0, 2, 3), 1e-5


class Normalise(minidl.Op):
    def forward(self, x: Array) -> Array:
        """`(x - mean) / sqrt(variance + EPS)`, for each channel of `(N, C, H, W)`."""
        return (x - x.mean(AXES, keepdims=True)) / (x.var(AXES, keepdims=True) + EPS) ** 0.5

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        """The gradient for `x`, on which the mean and the variance depend too."""
        std = (x.var(AXES, keepdims=True) + EPS).sqrt()
        y = (x - x.mean(AXES, keepdims=True)) / std
        along_y = (grad * y).mean(AXES, keepdims=True)
        return (grad - grad.mean(AXES, keepdims=True) - y * along_y) / std

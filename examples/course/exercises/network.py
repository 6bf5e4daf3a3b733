"""Exercise 14: a whole network, in NumPy alone.

Check it with: python examples/course/check.py network
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Array = np.ndarray


@dataclass(eq=False)
class Value:
    """An array, the values that it was made from, and the way from its gradient to theirs."""

    data: Array
    inputs: Sequence["Value"] = ()
    vjp: Callable[[Array], Sequence[Array]] = lambda grad: []


def relu(x: Value) -> Value:
    """The pattern for every op: compute the result, and say how its gradient goes back."""
    return Value(np.maximum(x.data, 0), [x], lambda grad: [grad * (x.data > 0)])


def backpropagate(loss: Value, grad: Array) -> dict[Value, Array]:
    """The gradient of each value, given `grad`, that of `loss`. From chapter 7."""
    raise NotImplementedError


def im2col(x: Array, size: int, stride: int) -> Array:
    """`(N, C, H, W)` to `(N, C, size * size, oH, oW)`, without padding. From chapter 3."""
    raise NotImplementedError


def col2im(cols: Array, shape: tuple[int, ...], size: int, stride: int) -> Array:
    """`(N, C, size * size, oH, oW)` to an array of `shape`, `(N, C, H, W)`. From chapter 5."""
    raise NotImplementedError


def conv(x: Value, weight: Value, bias: Value) -> Value:
    """`(N, C, H, W)` with `(F, C, k, k)` and `(F,)`, at stride 1. From chapters 3 and 5."""
    raise NotImplementedError


def max_pool(x: Value) -> Value:
    """The maximum of each 2x2 window, at stride 2. From chapter 6."""
    raise NotImplementedError


def dense(x: Value, weight: Value, bias: Value) -> Value:
    """Flatten each sample, then `x @ weight.T + bias`. `weight` is `(F, K)`. From chapter 8."""
    raise NotImplementedError


def cross_entropy(logits: Value, labels: Array) -> Value:
    """The mean loss of `(N, classes)` logits, for `(N,)` class numbers. From chapter 8."""
    raise NotImplementedError


def forward(images: Array, weights: list[Value]) -> Value:
    """The logits: `conv`, `max_pool` and `relu` for each weight and bias, `dense` for the last."""
    raise NotImplementedError


class Network:
    """`weights` is `[w0, b0, w1, b1, ...]`: any number of convolutions, then a dense layer."""

    def __init__(self, weights: list[Array], lr: float) -> None:
        self.weights, self.lr = weights, lr
        self.m = [np.zeros_like(weight) for weight in weights]
        self.v = [np.zeros_like(weight) for weight in weights]
        self.t = 0

    def logits(self, images: Array) -> Array:
        """`(N, C, H, W)` to `(N, classes)`."""
        return forward(images, [Value(weight) for weight in self.weights]).data

    def gradients(self, images: Array, labels: Array) -> list[Array]:
        """The gradient of the batch's loss for each of the weights."""
        raise NotImplementedError

    def step(self, images: Array, labels: Array) -> None:
        """One step of Adam, with betas of 0.9 and 0.999 and an eps of 1e-8. From chapter 11."""
        raise NotImplementedError

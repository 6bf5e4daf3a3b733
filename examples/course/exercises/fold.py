"""Exercise 16: a compiler pass that folds BatchNorm into a convolution.

Check it with: python examples/course/check.py fold
"""

from minidl.backend import Array

EPS = 1e-5


def fold(
    weight: Array, bias: Array, mean: Array, var: Array, gamma: Array, beta: Array
) -> tuple[Array, Array]:
    """The weight and the bias of one convolution that does the work of two layers.

    These are a convolution, and then `gamma * (y - mean) / sqrt(var + EPS) + beta`.
    `weight` is `(F, C, kH, kW)`, and the others are `(F,)`.
    """
    raise NotImplementedError

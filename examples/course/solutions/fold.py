"""Solution 16: a compiler pass that folds BatchNorm into a convolution."""

from minidl.backend import Array

EPS = 1e-5


def fold(
    weight: Array, bias: Array, mean: Array, var: Array, gamma: Array, beta: Array
) -> tuple[Array, Array]:
    """The weight and the bias of one convolution that does the work of two layers.

    These are a convolution, and then `gamma * (y - mean) / sqrt(var + EPS) + beta`.
    `weight` is `(F, C, kH, kW)`, and the others are `(F,)`.
    """
    factor = gamma / (var + EPS) ** 0.5
    return weight * factor[:, None, None, None], (bias - mean) * factor + beta

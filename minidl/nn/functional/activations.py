"""Activations and dropout. Each result has its input's shape."""

import math

from numpy.lib.array_utils import normalize_axis_index

from minidl import rng
from minidl.nn.functional import checks
from minidl.ops import elementwise, reduction
from minidl.tensor import Operand, Tensor, as_float, as_tensor


def relu(x: Operand) -> Tensor:
    """`max(x, 0)` for each element. NaN stays NaN."""
    return checks.numeric("relu", x).apply(elementwise.ReLU())


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_float(x)
    return x.where(x > 0, x * negative_slope)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's cumulative probability at `x`; or its "tanh" estimate."""
    x = as_float(x)
    if approximate == "none":
        return 0.5 * x * (1 + (x / math.sqrt(2)).apply(elementwise.Erf()))
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    raise ValueError(f'gelu: approximate must be "none" or "tanh", got {approximate!r}')


def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))` for each element."""
    return as_float(x).apply(elementwise.Sigmoid())


def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)` for each element."""
    x = as_float(x)
    return x * sigmoid(x)


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent of each element."""
    return as_tensor(x).tanh()


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, computed without overflow."""
    x = as_float(x)
    return x.apply(reduction.LogSoftmax(normalize_axis_index(axis, x.ndim, "softmax")))


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """Scores as probabilities that sum to one along `axis`."""
    return log_softmax(x, axis).exp()


def dropout(x: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zero each element with probability `p`, and scale the rest to keep the mean."""
    x, p = as_float(x), checks.fraction("dropout", "p", p)
    if not training or p == 0:
        return x
    if p == 1:
        return x * 0
    return x * Tensor.wrap(x.backend.dropout_mask(x.shape, 1 - p, x.dtype, rng.draw_seed()))

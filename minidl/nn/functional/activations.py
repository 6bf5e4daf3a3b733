"""Activations and dropout. Each result has its input's shape."""

import math

from numpy.lib.array_utils import normalize_axis_index

from minidl.nn.functional import checks
from minidl.ops import elementwise, reduction
from minidl.tensor import Operand, Tensor, as_float, as_tensor


def relu(x: Operand) -> Tensor:
    """`max(x, 0)` for each element. NaN stays NaN. Nair and Hinton (2010)."""
    return checks.numeric("relu", x).apply(elementwise.ReLU())


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere. Maas et al. (2013)."""
    x = as_float(x)
    return x.where(x > 0, x * negative_slope)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2` for each element. Hendrycks and Gimpel (2016).

    With `approximate="tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))` stands in for the erf.
    """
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
    """`x * sigmoid(x)` for each element, also called swish. Elfwing et al. (2018)."""
    x = as_float(x)
    return x * sigmoid(x)


def tanh(x: Operand) -> Tensor:
    """`(exp(x) - exp(-x)) / (exp(x) + exp(-x))` for each element."""
    return as_tensor(x).tanh()


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along `axis`, computed without overflow."""
    x = as_float(x)
    return x.apply(reduction.LogSoftmax(normalize_axis_index(axis, x.ndim, "softmax")))


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`: scores as probabilities that sum to one."""
    return log_softmax(x, axis).exp()


def dropout(x: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """If `training`, zero each element with probability `p`, and divide the rest by `1 - p`.

    That keeps the mean. Srivastava et al. (2014), "Dropout: a simple way to prevent neural networks
    from overfitting".
    """
    x, p = as_float(x), checks.fraction("dropout", "p", p)
    if not training or p == 0:
        return x
    if p == 1:
        return x * 0
    y: Tensor = elementwise.Dropout(1 - p)(x)[0]
    return y

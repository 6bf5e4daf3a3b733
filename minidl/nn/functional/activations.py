"""Activations and dropout. Each result has its input's shape."""

from numpy.lib.array_utils import normalize_axis_index

from minidl.core import Operand, Tensor, as_float, as_tensor, with_hints
from minidl.core.functions import full
from minidl.core.ops import activations, elementwise, reduction
from minidl.nn.functional import checks


@with_hints
def relu(x: Operand) -> Tensor:
    """`max(x, 0)` for each element. NaN stays NaN. Nair and Hinton (2010)."""
    return checks.numeric("relu", x).apply(elementwise.ReLU())


@with_hints
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere. Maas et al. (2013)."""
    slope = checks.number("leaky_relu", "negative_slope", negative_slope)
    return as_float(x).apply(activations.LeakyReLU(slope))


def prelu(x: Operand, weight: Operand) -> Tensor:
    """A leaky ReLU of `(N, C, ...)` with learnt slopes, `(C,)` or `(1,)`. He et al. (2015)."""
    x, weight = checks.with_weights("prelu", x, weight)
    if weight.size == 1:
        slopes = weight.reshape(())
    else:
        channels = x.shape[1:2] or (1,)
        checks.check_shape("prelu", "one slope, or one per channel: a weight", weight, channels)
        slopes = weight.reshape(-1, *[1] * (x.ndim - 2))
    return relu(x) + slopes * x.apply(activations.NegativePart())


@with_hints
def relu6(x: Operand) -> Tensor:
    """`min(max(x, 0), 6)` for each element."""
    return as_float(x).apply(activations.ReLU6())


@with_hints
def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere. Clevert et al. (2016)."""
    return as_float(x).apply(activations.ELU(checks.number("elu", "alpha", alpha)))


def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU. Where `beta * x > threshold`, it is `x`."""
    if checks.number("softplus", "beta", beta) == 0:
        raise ValueError("softplus: beta must not be zero")
    threshold = checks.number("softplus", "threshold", threshold)
    return as_float(x).apply(activations.Softplus(float(beta), threshold))


@with_hints
def hardsigmoid(x: Operand) -> Tensor:
    """`relu6(x + 3) / 6` for each element: a sigmoid made of straight lines."""
    return as_float(x).apply(activations.HardSigmoid())


@with_hints
def hardswish(x: Operand) -> Tensor:
    """`x * hardsigmoid(x)` for each element. Howard et al. (2019)."""
    return as_float(x).apply(activations.HardSwish())


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2` for each element. Hendrycks and Gimpel (2016).

    With `approximate="tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))` stands in for the erf.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f'gelu: approximate must be "none" or "tanh", got {approximate!r}')
    op = activations.TanhGELU() if approximate == "tanh" else activations.GELU()
    return as_float(x).apply(op)


def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))` for each element."""
    return as_float(x).apply(elementwise.Sigmoid())


@with_hints
def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)` for each element, also called swish. Elfwing et al. (2018)."""
    return as_float(x).apply(activations.SiLU())


def tanh(x: Operand) -> Tensor:
    """`(exp(x) - exp(-x)) / (exp(x) + exp(-x))` for each element."""
    return as_tensor(x).tanh()


@with_hints
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along `axis`, computed without overflow."""
    x = as_float(x)
    return x.apply(reduction.LogSoftmax(normalize_axis_index(axis, x.ndim, "softmax")))


@with_hints
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`: scores as probabilities that sum to one."""
    x = as_float(x)
    return x.apply(reduction.Softmax(normalize_axis_index(axis, x.ndim, "softmax")))


@with_hints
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
    op = elementwise.Dropout(1 - p)
    return op(x, op.draw_mask(x.shape, x.dtype, x))[0]  # type: ignore[no-any-return]


@with_hints
def dropout2d(
    x: Operand, p: float = 0.5, training: bool = True, *, data_format: str = "NCHW"
) -> Tensor:
    """`dropout` of whole channels of `(N, C, H, W)`, with the same `p` and `training`.

    Neighbouring pixels are alike, so dropping single ones hides little. Tompson et al. (2015).
    """
    x, p = as_float(x), checks.fraction("dropout2d", "p", p)
    images = checks.images_of("dropout2d", x.shape, data_format)
    if not training or p == 0:
        return x
    return x * dropout(full(images.shape((1,) * len(images.size)), 1, x.dtype, device=x.device), p)

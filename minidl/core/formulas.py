"""Formulas that are written once, and run on whatever has NumPy's arithmetic.

Arrays give a result. Tensors give one that can be differentiated again. `symbols.py` gives the
steps of an activation, which the tuned backends run in their own ways.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

# A minimax fit of atanh(erf(x)) / x, in powers of x * x
_ERF = (
    1.128378732e00,
    1.027721022e-01,
    -1.967093615e-04,
    -6.166005987e-04,
    8.669427419e-05,
    -5.544646639e-06,
    1.361322064e-07,
)


class Math(NamedTuple):
    """The functions that a formula may call, besides operators, `abs`, `clip` and `astype`."""

    exp: Callable[[Any], Any]
    log1p: Callable[[Any], Any]  # from 0 to 1
    erf: Callable[[Any], Any]
    sigmoid: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]


class Formula(Protocol):
    """A function of each element. Two that are equal compute the same."""

    def __hash__(self) -> int: ...

    def value(self, m: Math, x: Any) -> Any:
        """The function at `x`."""

    def derivative(self, m: Math, x: Any) -> Any:
        """Its derivative at `x`."""


def normalize_groups(x: Any, groups: int, eps: float) -> tuple[Any, Any]:
    """Each image's groups of channels as rows of mean 0 and variance 1, and their `1 / std`.

    `(N, C, ...)` gives `(N, groups, elements)` and `(N, groups, 1)`.
    """
    rows = _rows(x, groups)
    centred = rows - rows.mean(axis=2, keepdims=True)
    inverse_std = ((centred * centred).mean(axis=2, keepdims=True) + eps) ** -0.5
    return centred * inverse_std, inverse_std


def group_norm_grad(grad: Any, x: Any, weight: Any, groups: int, eps: float) -> tuple[Any, ...]:
    """Group normalisation's gradients for `x`, and each image's `(N, C)` for weight and bias."""
    normal, inverse_std = normalize_groups(x, groups, eps)
    grad = _rows(grad, len(weight))  # (N, C, pixels)
    scaled = (grad * weight[:, None]).reshape(normal.shape)
    # An element moves its own result, and the others of its group through the mean and variance.
    through_mean = scaled.mean(axis=2, keepdims=True)
    through_variance = normal * (scaled * normal).mean(axis=2, keepdims=True)
    x_grad = (scaled - through_mean - through_variance) * inverse_std
    weight_grad = (grad * normal.reshape(grad.shape)).sum(axis=2)
    return x_grad.reshape(x.shape), weight_grad, grad.sum(axis=2)


def _rows(x: Any, count: int) -> Any:
    """`(N, ...)` as `(N, count, rest)` in row-major order, where NumPy's sums do not drift."""
    return x.copy().reshape(len(x), count, math.prod(x.shape[1:]) // count)


def approximate_erf(x: Any, tanh: Callable[[Any], Any]) -> Any:
    """The error function to within 2e-7 in float32, as the tanh of an odd polynomial."""
    near = x.clip(-4.25, 4.25)  # where the tanh is exactly 1
    square = near * near
    series = _ERF[-1] * square
    for coefficient in _ERF[-2:0:-1]:
        series += coefficient
        series *= square
    series += _ERF[0]
    series *= near
    return tanh(series)


def erf_by_exp(exp: Callable[[Any], Any], x: Any) -> Any:
    """The same where `exp` is all there is, or is faster than a tanh."""
    return approximate_erf(x, lambda u: 1 - 2 / (1 + exp(u + u)))


def sigmoid_by_exp(exp: Callable[[Any], Any], x: Any) -> Any:
    """Where the exponential overflows, this rightly gives zero."""
    return 1 / (1 + exp(-x))

"""Products, running totals and norms. `axis` is one axis, several, or None for all."""

import math
import numbers

import numpy as np

from minidl.core import Axes, Operand, Tensor, as_float, as_tensor, with_hints
from minidl.core.functions.elementwise import isfinite
from minidl.core.functions.rearranging import along, pad
from minidl.core.ops import elementwise, reduction


@with_hints
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """The running sums along one axis, in the shape of `x`; by default of the flattened tensor."""
    x, axis = along("cumsum", x, axis)
    return x.apply(reduction.CumSum(axis))


@with_hints
def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """The running products along one axis, in the shape of `x`; by default flattened."""
    x, axis = along("cumprod", x, axis)
    return x.apply(reduction.CumProd(axis))


@with_hints
def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product along `axis`, which is dropped unless `keepdims`."""
    x = as_tensor(x)
    axes = x._axes(axis)
    others = [i for i in range(x.ndim) if i not in axes]
    rows = x.transpose([*others, *axes]).reshape(*[x.shape[i] for i in others], x._count(axes))
    rows = pad(rows, [(0, 0)] * len(others) + [(1, 0)], constant_values=1)  # a row may be empty
    products = cumprod(rows, -1)[..., -1]
    return products.reshape(reduction.kept_shape(x.shape, axes)) if keepdims else products


@with_hints
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, which is dropped unless `keepdims`. It cannot overflow."""
    x = as_float(x)
    shift = _finite_maximum(x, axis)
    with np.errstate(divide="ignore", over="ignore"):  # the result may be infinite
        result = (x - shift).exp().sum(axis, keepdims=True).log() + shift
    return result if keepdims else result.squeeze(x._axes(axis))


@with_hints
def norm(x: Operand, p: float = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`sum(abs(x) ** p) ** (1 / p)` along `axis`, which is dropped unless `keepdims`.

    The elements count as one vector, also in a matrix. `p` is positive, `inf` for the largest
    absolute value, or 0 to count the elements that are not zero. At zero the gradient is zero.
    """
    if not isinstance(p, numbers.Real) or not p >= 0:
        raise ValueError(f"norm: p must be a number of 0 or more, got {p!r}")
    x = as_float(x)
    if p == 0:
        return x.apply(elementwise.Staircase("sign")).abs().sum(axis, keepdims)
    if p == 1:
        return x.abs().sum(axis, keepdims)
    if p == math.inf:
        return _largest(x.abs(), axis, keepdims)
    scale = _finite_maximum(x.abs(), axis)  # so that no power overflows or vanishes
    scale = scale.where(scale != 0, 1)
    powers = (x / scale) ** 2 if p == 2 else _power((x / scale).abs(), float(p))
    result = _power(powers.sum(axis, keepdims=True), 1 / float(p)) * scale
    return result if keepdims else result.squeeze(x._axes(axis))


def _finite_maximum(x: Tensor, axis: Axes) -> Tensor:
    """The maximum as a constant, with its axes kept. It is 0 where there is no finite one."""
    top = x.detach().max(axis, keepdims=True) if x.size else x.detach().sum(axis, keepdims=True)
    return top.where(isfinite(top), 0)


def _largest(sizes: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """The maximum, whose gradient all the elements that hold it share."""
    holds = ~(sizes < sizes.max(axis, keepdims=True))
    return sizes.where(holds, 0).sum(axis, keepdims) / holds.sum(axis, keepdims)


def _power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, with the gradient 0 at zero, where a root's would be infinite."""
    return (x.where(x != 0, 1) ** exponent).where(x != 0, 0)

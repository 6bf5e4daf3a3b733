"""Group normalisation of dense `(H, C, W, N)`. What an image's channel has one of is `(C, N)`."""

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.numpy.channels import line_sums
from minidl.backend.numpy.layout import unbuffered
from minidl.core import Array


@unbuffered()
def group_norm(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    """`Backend.group_norm`."""
    y, inverse_std = _centred(x, groups, eps)
    y *= _as_row(inverse_std * weight[:, None], x)
    y += _as_row(bias[:, None], x)
    return y


@unbuffered()
def group_norm_grad(grad: Array, x: Array, weight: Array, groups: int, eps: float) -> list[Array]:
    """`Backend.group_norm_grad`."""
    (x_grad, inverse_std), weight = _centred(x, groups, eps), weight[:, None]
    weight_grad, bias_grad = _sums(grad, x_grad) * inverse_std, _sums(grad)
    x_grad *= _as_row(-_means(weight_grad * weight, x, groups) * inverse_std**2, x)
    x_grad -= _as_row(_means(bias_grad * weight, x, groups) * inverse_std, x)
    x_grad += np.multiply(grad, _as_row(inverse_std * weight, x), out=empty(x.shape, x.dtype))
    return [x_grad, weight_grad.T.astype(x.dtype), bias_grad.T.astype(x.dtype)]


def _centred(x: Array, groups: int, eps: float) -> tuple[Array, Array]:
    """`x` less its group's mean, and the group's `1 / std`."""
    y = np.subtract(x, _as_row(_means(_sums(x), x, groups), x), out=empty(x.shape, x.dtype))
    return y, (_means(_sums(y, y), x, groups) + eps) ** -0.5


def _sums(*factors: Array) -> Array:
    """The sums of a product over each image's pixels: first of the rows, then in float64."""
    if factors[0].shape[-1] == 1:
        return line_sums(*[x.reshape(*x.shape[:2], -1) for x in factors])[:, None]
    row = np.einsum(",".join(["h..."] * len(factors)) + "->...", *factors)
    return row.reshape(len(row), -1, row.shape[-1]).sum(axis=1, dtype=np.float64)


def _means(sums: Array, x: Array, groups: int) -> Array:
    """From each channel's sum over the pixels of `x`, the mean of its group."""
    means = sums.reshape(groups, -1, x.shape[-1]).mean(axis=1) * sums.size / x.size
    return means.repeat(len(sums) // groups, axis=0)


def _as_row(values: Array, x: Array) -> Array:
    """`(C, N)` as a dense `(C, W, N)`, so that each pass is a long run."""
    values = values.reshape(len(values), *[1] * (x.ndim - 3), -1)
    shape = x.shape[1:] if x.shape[-1] > 1 else values.shape
    return np.broadcast_to(values, shape).astype(x.dtype, order="C")

"""Sums over the channels of dense `(H, C, W, N)`, and the normalisations that are made of them."""

from collections.abc import Callable

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.numpy.blocks import in_blocks
from minidl.backend.numpy.layout import unbuffered
from minidl.core import Array

LONGEST_DOT = 2048  # BLAS divides these terms among a few dozen float32 sums. More would drift


def sums(x: Array) -> Array:
    """Each channel's sum, `(C,)`."""
    lines, total = _lines(x), np.empty(x.shape[1], x.dtype)

    def block(channels: slice) -> None:
        total[channels] = _line_sums(lines[:, channels])

    _in_blocks(block, x, 1)
    return total


def moments(x: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    lines, count = _lines(x), x.size // x.shape[1]
    mean, variance = np.empty((2, x.shape[1]), x.dtype)

    def block(channels: slice) -> None:
        mean[channels] = _line_sums(lines[:, channels]) / count
        centred = _centred(lines, mean, channels)
        variance[channels] = _line_sums(centred, centred) / count

    _in_blocks(block, x, 2)
    return mean, variance


def batch_norm(x: Array, mean: Array, scale: Array, bias: Array) -> Array:
    """`(x - mean) * scale + bias`."""
    y = empty(x.shape, x.dtype)

    def block(channels: slice) -> None:
        out = _centred(_lines(x), mean, channels, _lines(y))
        out *= scale[channels, None]
        out += bias[channels, None]

    _in_blocks(block, x, 2)
    return y


def batch_norm_sums(grad: Array, x: Array, mean: Array, inverse_std: Array) -> tuple[Array, Array]:
    """The gradients for BatchNorm's weight and bias."""
    products, bias_grad = np.empty_like(mean), np.empty_like(mean)

    def block(channels: slice) -> None:
        grads = _lines(grad)[:, channels]
        products[channels] = _line_sums(grads, _centred(_lines(x), mean, channels))
        bias_grad[channels] = _line_sums(grads)

    _in_blocks(block, x, 3)
    return products * inverse_std, bias_grad


def x_grad(grad: Array, x: Array, *terms: Array) -> Array:
    """The gradient for BatchNorm's input."""
    mean, inverse_std, weight, weight_grad, bias_grad, count = terms
    factor, shift = -weight_grad * inverse_std / count, bias_grad / count
    scale = weight * inverse_std
    result = empty(x.shape, x.dtype)

    def block(channels: slice) -> None:
        out = _centred(_lines(x), mean, channels, _lines(result))
        out *= factor[channels, None]
        out += _lines(grad)[:, channels]
        out -= shift[channels, None]
        out *= scale[channels, None]

    _in_blocks(block, x, 3)
    return result


def _lines(x: Array) -> Array:
    return x.reshape(len(x), x.shape[1], -1)


def _centred(lines: Array, mean: Array, channels: slice, out: Array = None) -> Array:
    some = lines[:, channels]
    out = empty(some.shape, some.dtype) if out is None else out[:, channels]
    return np.subtract(some, mean[channels, None], out=out)


def _line_sums(a: Array, b: Array = None) -> Array:
    """Each channel's sum of `a`, or of `a * b`, for `(H, c, L)`. The rows are added in float64."""
    total = np.zeros(a.shape[1])
    for start in range(0, a.shape[2], LONGEST_DOT):
        piece = a[:, :, (run := slice(start, start + LONGEST_DOT))]
        other = np.ones(piece.shape[2], a.dtype) if b is None else b[:, :, run]
        total += np.vecdot(piece, other).sum(axis=0, dtype=np.float64)
    return total


def _in_blocks(block: Callable[[slice], None], x: Array, arrays: int) -> None:
    with unbuffered():
        in_blocks(block, x.shape[1], arrays * x[:, 0].nbytes)


# Group normalisation. What an image's channel has one of is `(C, N)`.


@unbuffered()
def group_norm(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    """`Backend.group_norm`."""
    y, inverse_std = _less_group_mean(x, groups, eps)
    y *= _as_row(inverse_std * weight[:, None], x)
    y += _as_row(bias[:, None], x)
    return y


@unbuffered()
def group_norm_grad(grad: Array, x: Array, weight: Array, groups: int, eps: float) -> list[Array]:
    """`Backend.group_norm_grad`."""
    (x_grad, inverse_std), weight = _less_group_mean(x, groups, eps), weight[:, None]
    weight_grad, bias_grad = _pixel_sums(grad, x_grad) * inverse_std, _pixel_sums(grad)
    x_grad *= _as_row(-_group_means(weight_grad * weight, x, groups) * inverse_std**2, x)
    x_grad -= _as_row(_group_means(bias_grad * weight, x, groups) * inverse_std, x)
    x_grad += np.multiply(grad, _as_row(inverse_std * weight, x), out=empty(x.shape, x.dtype))
    return [x_grad, weight_grad.T.astype(x.dtype), bias_grad.T.astype(x.dtype)]


def _less_group_mean(x: Array, groups: int, eps: float) -> tuple[Array, Array]:
    """`x` less its group's mean, and the group's `1 / std`."""
    means = _group_means(_pixel_sums(x), x, groups)
    y = np.subtract(x, _as_row(means, x), out=empty(x.shape, x.dtype))
    return y, (_group_means(_pixel_sums(y, y), x, groups) + eps) ** -0.5


def _pixel_sums(*factors: Array) -> Array:
    """The sums of a product over each image's pixels: first of the rows, then in float64."""
    if factors[0].shape[-1] == 1:
        return _line_sums(*[x.reshape(*x.shape[:2], -1) for x in factors])[:, None]
    row = np.einsum(",".join(["h..."] * len(factors)) + "->...", *factors)
    return row.reshape(len(row), -1, row.shape[-1]).sum(axis=1, dtype=np.float64)


def _group_means(sums: Array, x: Array, groups: int) -> Array:
    """From each channel's sum over the pixels of `x`, the mean of its group."""
    means = sums.reshape(groups, -1, x.shape[-1]).mean(axis=1) * sums.size / x.size
    return means.repeat(len(sums) // groups, axis=0)


def _as_row(values: Array, x: Array) -> Array:
    """`(C, N)` as a dense `(C, W, N)`, so that each pass is a long run."""
    values = values.reshape(len(values), *[1] * (x.ndim - 3), -1)
    shape = x.shape[1:] if x.shape[-1] > 1 else values.shape
    return np.broadcast_to(values, shape).astype(x.dtype, order="C")

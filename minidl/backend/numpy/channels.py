"""Sums and scalings per channel, on dense `(H, C, W, N)`, one block of channels at a time."""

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
        total[channels] = line_sums(lines[:, channels])

    _in_blocks(block, x, 1)
    return total


def moments(x: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    lines, count = _lines(x), x.size // x.shape[1]
    mean, variance = np.empty((2, x.shape[1]), x.dtype)

    def block(channels: slice) -> None:
        mean[channels] = line_sums(lines[:, channels]) / count
        centred = _centred(lines, mean, channels)
        variance[channels] = line_sums(centred, centred) / count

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
        products[channels] = line_sums(grads, _centred(_lines(x), mean, channels))
        bias_grad[channels] = line_sums(grads)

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


def line_sums(a: Array, b: Array = None) -> Array:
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

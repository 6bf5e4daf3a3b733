"""Sums and scalings per channel, on dense `(N, ..., C)`, with the lanes over the channels."""

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu.blocks import in_chunks, in_row_chunks
from minidl.backend.cpu.memory import empty
from minidl.backend.numba.jit import kernel
from minidl.backend.numba.lanes import WIDTH, load, multiply_add, single, store

ROWS = 32  # summed in float32 at a time; their sums are added in float64


def sums(x: Array) -> Array:
    """Each channel's sum, `(C,)`."""
    rows = x.reshape(-1, x.shape[-1])
    return in_chunks(lambda part: _column_sums(rows[part]), len(rows), rows[0].nbytes)


@kernel
def _column_sums(x: Array) -> Array:
    """Adds up long rows of `ROWS` pixels, which any number of channels vectorises along."""
    channels = x.shape[1]
    flat, partial = x.reshape(-1), np.zeros(ROWS * channels, np.float32)
    totals = np.zeros(channels)
    for step, start in enumerate(range(0, len(flat), len(partial))):
        row = flat[start : start + len(partial)]
        for i in range(len(row)):
            partial[i] += row[i]
        if step % ROWS == ROWS - 1 or start + len(partial) >= len(flat):
            for pixel in range(ROWS):
                for c in range(channels):
                    totals[c] += partial[pixel * channels + c]
            partial[:] = 0
    return totals.astype(np.float32)


def moments(x: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    count = x.size // x.shape[-1]
    mean = sums(x) / count
    return mean, (_correlate(x, mean, x, mean)[1] / count).astype(np.float32)


def batch_norm(x: Array, mean: Array, scale: Array, bias: Array) -> Array:
    """`(x - mean) * scale + bias`."""
    return _combine(x, x, np.array([mean, scale, bias]))


def batch_norm_grad(
    grad: Array, x: Array, mean: Array, inverse_std: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """The gradients for `x`, the weight and the bias."""
    count, scale = x.size // x.shape[-1], weight * inverse_std
    bias_grad, products = _correlate(grad, np.zeros_like(mean), x, mean).astype(np.float32)
    weight_grad = products * inverse_std
    gradient, shift = -scale * weight_grad * inverse_std / count, -scale * bias_grad / count
    return _combine(x, grad, np.array([mean, gradient, shift, scale])), weight_grad, bias_grad


def _correlate(a: Array, a_mean: Array, b: Array, b_mean: Array) -> Array:
    """`(2, C)`: each channel's sum of `a - a_mean`, and of `(a - a_mean) * (b - b_mean)`."""
    a, b = a.reshape(-1, len(a_mean)), b.reshape(-1, len(a_mean))
    return in_chunks(lambda part: _sums(a[part], a_mean, b[part], b_mean), len(a), a[0].nbytes)


@kernel
def _sums(a: Array, a_mean: Array, b: Array, b_mean: Array) -> Array:
    zero, channels = single(0), len(a_mean)
    totals, partial = np.zeros((2, channels)), np.empty((2, channels), np.float32)
    for first in range(0, len(a), ROWS):
        for c in range(0, channels, WIDTH):
            count, total, product = channels - c, zero, zero
            a_centre, b_centre = load(zero, a_mean, c, count), load(zero, b_mean, c, count)
            for row in range(first, min(first + ROWS, len(a))):
                left = load(zero, a, row * channels + c, count) - a_centre
                right = load(zero, b, row * channels + c, count) - b_centre
                total, product = total + left, multiply_add(left, right, product)
            store(total, partial, c, count)
            store(product, partial, channels + c, count)
        for c in range(channels):
            totals[0, c] += partial[0, c]
            totals[1, c] += partial[1, c]
    return totals


def _combine(x: Array, other: Array, numbers: Array) -> Array:
    """`(x - numbers[0]) * numbers[1] + numbers[2]`, plus `other * numbers[3]` if there is one."""
    out = empty(x.shape, np.float32)
    in_row_chunks(_affine, [array.reshape(-1, x.shape[-1]) for array in (x, other, out)], numbers)
    return out


@kernel
def _affine(x: Array, other: Array, out: Array, numbers: Array) -> None:
    zero, channels = single(0), x.shape[1]
    for row in range(len(x)):
        for c in range(0, channels, WIDTH):
            count, position = channels - c, row * channels + c
            centred = load(zero, x, position, count) - load(zero, numbers, c, count)
            scale = load(zero, numbers, channels + c, count)
            value = multiply_add(centred, scale, load(zero, numbers, 2 * channels + c, count))
            if len(numbers) == 4:
                scale = load(zero, numbers, 3 * channels + c, count)
                value = multiply_add(load(zero, other, position, count), scale, value)
            store(value, out, position, count)

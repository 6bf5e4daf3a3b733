"""Sums and scalings per channel, on dense `(N, ..., C)`.

NumPy is slow on rows as short as C. So each image is one long row, against which the per-channel
numbers are repeated.
"""

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned.blocks import in_blocks
from minidl.backend.tuned.layout import for_each_pixel
from minidl.backend.tuned.memory import empty


def sums(x: Array) -> Array:
    """Each channel's sum, `(C,)`."""
    rows = _rows(x)
    total = in_blocks(lambda part: rows[part].sum(axis=0), len(x), rows[0].nbytes)
    return _fold(total, x)


def moments(x: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    count = x.size // x.shape[-1]
    rows, mean = _rows(x), sums(x) / count
    means = for_each_pixel(mean, x)

    def block(part: slice) -> Array:
        centred = np.subtract(rows[part], means, out=empty(rows[part].shape, x.dtype))
        return np.einsum("ij,ij->j", centred, centred)

    return mean, _fold(in_blocks(block, len(x), 2 * rows[0].nbytes), x) / count


def batch_norm(x: Array, mean: Array, scale: Array, bias: Array) -> Array:
    """`(x - mean) * scale + bias`."""
    rows, y = _rows(x), empty(x.shape, x.dtype)
    means, scales, biases = (for_each_pixel(values, x) for values in (mean, scale, bias))

    def block(part: slice) -> None:
        out = np.subtract(rows[part], means, out=_rows(y)[part])
        out *= scales
        out += biases

    in_blocks(block, len(x), 2 * rows[0].nbytes)
    return y


def batch_norm_grad(
    grad: Array, x: Array, mean: Array, inverse_std: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """The gradients for `x`, the weight and the bias."""
    count, x_grad = x.size // x.shape[-1], empty(x.shape, x.dtype)
    grads, rows, out, means = _rows(grad), _rows(x), _rows(x_grad), for_each_pixel(mean, x)

    def correlate(part: slice) -> Array:
        centred = np.subtract(rows[part], means, out=out[part])
        return np.stack([np.einsum("ij,ij->j", grads[part], centred), grads[part].sum(axis=0)])

    products, totals = in_blocks(correlate, len(x), 3 * rows[0].nbytes)
    weight_grad, bias_grad = _fold(products, x) * inverse_std, _fold(totals, x)
    per_channel = -weight_grad * inverse_std / count, bias_grad / count, weight * inverse_std
    slopes, shifts, scales = (for_each_pixel(values, x) for values in per_channel)

    def combine(part: slice) -> None:
        block = out[part]  # still holds x - mean
        block *= slopes
        block += grads[part]
        block -= shifts
        block *= scales

    in_blocks(combine, len(x), 2 * rows[0].nbytes)
    return x_grad, weight_grad, bias_grad


def _rows(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _fold(row: Array, x: Array) -> Array:
    """A long row of partial sums as one sum for each channel."""
    return np.add.reduce(row.reshape(-1, x.shape[-1]).T.copy(), axis=1)  # dense, so summed pairwise

"""Sums and scalings per channel, on dense `(N, ..., C)`.

NumPy is slow on rows as short as C. So each image is one long row, against which the per-channel
numbers are repeated.
"""

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu.blocks import in_blocks
from minidl.backend.cpu.layout import for_each_pixel
from minidl.backend.cpu.memory import empty

LONGEST_SUM = 32  # terms in float32. A longer sum drifts, so it goes on in float64


def sums(x: Array) -> Array:
    """Each channel's sum, `(C,)`."""
    rows = _rows(x)
    return in_blocks(lambda part: _sums(x, rows[part]), len(x), rows[0].nbytes).astype(x.dtype)


def moments(x: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    count = x.size // x.shape[-1]
    rows, mean = _rows(x), sums(x) / count
    means = for_each_pixel(mean, x)

    def block(part: slice) -> Array:
        centred = np.subtract(rows[part], means, out=empty(rows[part].shape, x.dtype))
        return _sums(x, centred, centred)

    return mean, (in_blocks(block, len(x), 2 * rows[0].nbytes) / count).astype(x.dtype)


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


def batch_norm_sums(grad: Array, x: Array, mean: Array, inverse_std: Array) -> tuple[Array, Array]:
    """The gradients for BatchNorm's weight and bias."""
    grads, rows, means = _rows(grad), _rows(x), for_each_pixel(mean, x)

    def block(part: slice) -> Array:
        centred = np.subtract(rows[part], means, out=empty(rows[part].shape, x.dtype))
        return np.stack([_sums(x, grads[part], centred), _sums(x, grads[part])])

    products, bias_grad = in_blocks(block, len(x), 3 * rows[0].nbytes).astype(x.dtype)
    return products * inverse_std, bias_grad


def batch_norm_grad(grad: Array, x: Array, count: int, *per_channel: Array) -> Array:
    """The gradient for its input, where the statistics are those of `count` pixels."""
    mean, inverse_std, scale, weight_grad, bias_grad = per_channel
    numbers = mean, -weight_grad * inverse_std / count, bias_grad / count, scale
    means, factors, shifts, scales = (for_each_pixel(values, x) for values in numbers)
    grads, rows, x_grad = _rows(grad), _rows(x), empty(x.shape, x.dtype)

    def block(part: slice) -> None:
        out = np.subtract(rows[part], means, out=_rows(x_grad)[part])
        out *= factors
        out += grads[part]
        out -= shifts
        out *= scales

    in_blocks(block, len(x), 3 * rows[0].nbytes)
    return x_grad


def _rows(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _sums(x: Array, *factors: Array) -> Array:
    """For some rows of `x`, each channel's sum of the product of `factors`, in float64."""
    formula, count = ",".join(["...ij"] * len(factors)) + "->...j", len(factors[0])
    whole = count - count % LONGEST_SUM
    pieces = [[a[:whole].reshape(-1, LONGEST_SUM, a.shape[1]) for a in factors]] if whole else []
    pieces += [[a[whole:] for a in factors]] if whole < count else []
    partial = [np.einsum(formula, *piece).reshape(-1, x.shape[-1]) for piece in pieces]
    # Transposed and dense, each channel is summed pairwise.
    return sum(part.T.copy().sum(axis=1).astype(np.float64) for part in partial)

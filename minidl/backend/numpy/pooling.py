"""Pooling of dense `(H, C, W, N)`, one block of channels at a time, and interpolation.

A block's windows are first copied apart, as `(K, H', c, W', N)`, so that every pass is a long run.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.numpy import layout
from minidl.backend.numpy.blocks import in_blocks
from minidl.core import Array, Shape, Taps, Window, span

LONGEST_SUM = 32  # terms in float32. A longer sum drifts


def max_pool(x: Array, window: Window) -> tuple[Array, Array] | None:
    """The maxima and their argmax; None if one is NaN or -inf, which need the textbook's care."""
    y = _resized(x, window.output_size)
    argmax = empty(y.shape, np.min_scalar_type(window.cells - 1))

    def block(channels: slice) -> int:
        best, *others = _gather(x[:, channels], window, -math.inf)
        if not others:
            y[:, channels] = best
        where = np.zeros(best.shape, argmax.dtype)
        for offset, pixels in enumerate(others, start=1):
            np.maximum(where, (pixels > best).view(np.uint8) * argmax.dtype.type(offset), out=where)
            best = np.maximum(best, pixels, out=y[:, channels])
        argmax[:, channels] = where
        return not best.min() > -math.inf

    return None if _in_blocks(block, y, window) else (y, argmax)


def sum_pool(x: Array, window: Window) -> Array:
    """`(H, C, W, N)` to `(H', C, W', N)`."""
    y = _resized(x, window.output_size)

    def block(channels: slice) -> None:
        pixels = _gather(x[:, channels], window, 0)
        if 1 < window.cells <= LONGEST_SUM:
            functools.reduce(functools.partial(np.add, out=y[:, channels]), pixels)
        else:
            y[:, channels] = pixels.sum(axis=0, dtype=np.float64)

    _in_blocks(block, y, window)
    return y


def max_pool_grad(grad: Array, argmax: Array, window: Window) -> Array:
    """`(H', C, W', N)` to `(H, C, W, N)`."""
    bits = grad.view(f"i{grad.itemsize}")  # as integers, times zero is zero even for NaN
    offsets = np.arange(window.cells, dtype=argmax.dtype).reshape(-1, *[1] * grad.ndim)

    def contributions(channels: slice) -> Array:
        is_maximum = (argmax[:, channels] == offsets).view(np.int8)
        out = empty(is_maximum.shape, bits.dtype)
        return np.multiply(bits[:, channels], is_maximum, out=out).view(grad.dtype)

    return _scatter(contributions, grad, window)


def spread(y: Array, window: Window) -> Array:
    """Sum pooling's backward: `(H', C, W', N)` to `(H, C, W, N)`."""
    repeated = np.broadcast_to(y, (window.cells, *y.shape))
    return _scatter(lambda channels: repeated[:, :, channels], y, window)


def _gather(x: Array, window: Window, pad_value: float) -> Array:
    image = layout.padded(x, window, slice(0, window.output_size[0]), pad_value)
    view = layout.slide(image, window)
    return layout.dense(view).reshape(window.cells, *view.shape[window.rank :])


def _scatter(values_of: Callable[[slice], Array], y: Array, window: Window) -> Array:
    """Add `values_of(channels)`, which is `(K, H', c, W', N)`, onto the windows' pixels."""
    x = _resized(y, window.input_size)
    have_overlaps = any(a.stride < span(a.kernel, a.dilation) for a in window.axes)
    is_direct = not (window.is_padded or have_overlaps)

    def block(channels: slice) -> None:
        target, values = x[:, channels], values_of(channels)
        if not is_direct or values.size < target.size:
            target.fill(0)
        if is_direct:
            view = layout.slide(x, window)[*[slice(None)] * (window.rank + 1), channels]
            np.copyto(*layout.as_runs(view, values.reshape(view.shape)))
            return
        with layout.unbuffered():
            for part, (windows, positions) in zip(values, window.overlaps, strict=True):
                covered = target[positions[0], :, *positions[1:]]
                covered += part[windows[0], :, *windows[1:]]

    _in_blocks(block, y, window)
    return x


def _resized(x: Array, size: Shape) -> Array:
    return empty((size[0], x.shape[1], *size[1:], x.shape[-1]), x.dtype)


def _in_blocks(block: Callable[[slice], Array], y: Array, window: Window) -> Array:
    return in_blocks(block, y.shape[1], (window.cells + 2) * y[:, 0].nbytes)


# Interpolation along one axis, as products with blocks of a banded matrix

MOST_TAPS = 16
BLOCK = 32  # outputs. A larger block multiplies more zeros, and a smaller one takes more calls


def resample(x: Array, axis: int, taps: Taps) -> Array:
    """`Backend.resample` of finite numbers. An infinity would spoil its whole block."""
    order = layout.memory_order(x)
    x, axis = layout.dense(x.transpose(order)), order.index(axis)
    y = empty((*x.shape[:axis], len(taps.indices), *x.shape[axis + 1 :]), x.dtype)
    source, target = (a.reshape(math.prod(a.shape[:axis]), a.shape[axis], -1) for a in (x, y))
    for first in range(0, len(taps.indices), BLOCK):
        outputs = slice(first, first + BLOCK)
        inputs, matrix = _block(taps.indices[outputs], taps.weights[outputs].astype(x.dtype))
        if source.shape[2] == 1:
            np.matmul(source[:, inputs, 0], matrix.T, out=target[:, outputs, 0])
        else:
            np.matmul(matrix, source[:, inputs], out=target[:, outputs])
    return y.transpose(np.argsort(order))


def _block(indices: Array, weights: Array) -> tuple[slice, Array]:
    """The inputs that some outputs read, and the matrix `(outputs, inputs)` of their weights."""
    rows, taps = np.nonzero(weights)
    columns = indices[rows, taps]
    start, stop = (columns.min(), columns.max() + 1) if len(columns) else (0, 1)
    matrix = np.zeros((len(indices), stop - start), weights.dtype)
    np.add.at(matrix, (rows, columns - start), weights[rows, taps])
    return slice(start, stop), matrix

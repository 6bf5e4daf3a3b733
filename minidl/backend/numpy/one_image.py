"""Inference on one image, where Python would take longer than the arithmetic.

With no batch to put last, memory is row-major and convolution is the textbook's. Each thread makes
a layer's padded image and the view of its windows only once.
"""

import math
import threading
from typing import Any

import numpy as np

from minidl.backend.base import TunedBackend
from minidl.backend.numpy import layout
from minidl.backend.numpy.pooling import LONGEST_SUM
from minidl.core import Array, Window


class OneImageKernels(TunedBackend, threading.local):
    """The kernels that differ from those for a batch. No im2col has over `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._memory, self._known = np.empty(most_bytes, np.uint8), dict[Any, Any]()

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        """The columns last until the next call."""
        if (key := (id(window), x.shape, pad_value)) not in self._known:
            self._known[key] = _views(x, window, pad_value, self._memory)
        inside, windows, target, columns = self._known[key]
        inside[...] = x
        target[...] = windows
        return columns

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        columns = x if window.cells == 1 and window.is_tiling else self.im2col(x, window)
        filters = weight.reshape(groups, len(weight) // groups, -1)  # (G, F, C*K)
        y = filters @ columns.reshape(groups, filters.shape[2], -1)  # (G, F, L)
        if bias is not None:
            y += bias.reshape(groups, -1, 1)
        return y.reshape(1, len(weight), *window.output_size)

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        """Only a backward pass would read the argmax."""
        return self._pool(np.maximum, x, window, -math.inf), None

    def sum_pool(self, x: Array, window: Window) -> Array:
        if window.cells > LONGEST_SUM:
            return TunedBackend.sum_pool(self, x, window)
        return self._pool(np.add, x, window, 0)

    def _pool(self, combine: np.ufunc, x: Array, window: Window, pad_value: float) -> Array:
        if window.is_padded or window.kernel_size != (2, 2):
            return combine.reduce(self.im2col(x, window, pad_value), axis=2)
        (_, (top, left)), *_, (_, (bottom, right)) = window.overlaps  # the usual pool needs no copy
        rows = combine(x[:, :, top], x[:, :, bottom])
        return combine(rows[..., left], rows[..., right])

    def spread(self, y: Array, window: Window) -> Array:
        if not window.is_tiling:
            return TunedBackend.spread(self, y, window)
        for axis in reversed(range(window.rank)):
            y = y.repeat(window.stride[axis], axis + 2)
        return y

    conv_input_grad, matmul = TunedBackend.conv_input_grad, TunedBackend.matmul
    batch_norm = TunedBackend.batch_norm


def _views(x: Array, window: Window, pad_value: float, memory: Array) -> tuple[Array, ...]:
    """Where `x` lies in its padding, the windows on that, their place in `memory`, and im2col's."""
    sides = list(zip(window.input_size, window.margins, strict=True))
    padded = np.full((x.shape[1], *[n + sum(margins) for n, margins in sides]), pad_value, x.dtype)
    inside = padded[None, :, *[slice(before, before + n) for n, (before, _) in sides]]
    shape = len(padded), *window.kernel_size, *window.output_size
    channel, *steps = padded.strides
    strides = channel, *np.multiply(steps, window.dilation), *np.multiply(steps, window.stride)
    windows = np.ndarray(shape, x.dtype, padded, strides=strides)
    target = np.ndarray(shape, x.dtype, memory)
    columns = target.reshape(1, len(padded), window.cells, *window.output_size)
    return inside, *layout.as_runs(windows, target), columns

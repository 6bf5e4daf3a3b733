"""Inference on one image, where Python would take longer than the arithmetic.

With no batch to put last, memory is row-major and convolution is the textbook's. Each thread makes
a layer's padded image and the view of its windows only once.
"""

import functools
import math
import threading

import numpy as np

from minidl.backend.base import TunedBackend
from minidl.backend.numpy import layout
from minidl.backend.numpy.elementwise import ZEROS
from minidl.backend.numpy.pooling import LONGEST_SUM
from minidl.core import Array, Window


class OneImageKernels(TunedBackend):
    """The kernels that differ from those for a batch. No im2col has over `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._by_thread = most_bytes, threading.local()

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        """The columns last until the next call."""
        known, key = vars(self._by_thread), (id(window), x.shape, pad_value)
        if key not in known:
            memory = known.setdefault("memory", np.empty(self._most_bytes, np.uint8))
            known[key] = _views(x, window, pad_value, memory)
        inside, windows, target, columns = known[key]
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
        if window.is_padded or not 1 < window.cells <= LONGEST_SUM:
            return combine.reduce(self.im2col(x, window, pad_value), axis=2)
        for keys in _offsets_by_axis(window):  # kH + kW passes in place of kH * kW
            x = functools.reduce(combine, map(x.__getitem__, keys))
        return x

    def spread(self, y: Array, window: Window) -> Array:
        if not window.is_tiling:
            return TunedBackend.spread(self, y, window)
        for axis in reversed(range(window.rank)):
            y = y.repeat(window.stride[axis], axis + 2)
        return y

    def relu_in_place(self, y: Array) -> Array:
        if y.nbytes > ZEROS.nbytes:
            return super().relu_in_place(y)
        return np.maximum(y, np.ndarray(y.shape, y.dtype, ZEROS), out=y)

    conv_input_grad, matmul = TunedBackend.conv_input_grad, TunedBackend.matmul
    batch_norm = TunedBackend.batch_norm


@functools.lru_cache(maxsize=256)
def _offsets_by_axis(window: Window) -> list[list[tuple[slice, ...]]]:
    """For each axis, the keys that select the pixels under each of the kernel's offsets."""
    return [
        [(*[slice(None)] * number, axis.overlap(k)[1]) for k in range(axis.kernel)]
        for number, axis in enumerate(window.axes, start=2)
    ]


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

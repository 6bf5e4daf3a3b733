"""The default backend: the textbook's kernels, rearranged for NumPy's speed.

The methods here only translate between the ops' `(N, C, *size)` and channels-last memory. Empty
arrays and other dtypes than float32 and float64 go to the textbook.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.base import Array, Backend, other_axes
from minidl.backend.cpu import blas, layout, mirror
from minidl.backend.cpu.layout import channels_first, pixels
from minidl.backend.cpu.memory import empty
from minidl.backend.cpu.schedule import count_chunks
from minidl.backend.memoizing import memoize
from minidl.backend.numpy import channels, convolution, elementwise, pooling, runner
from minidl.backend.program import Call, Linked, Program
from minidl.shapes import Shape
from minidl.window import Window


class NumpyBackend(Backend):
    """Channels-last memory, cache-sized blocks, reused buffers and a chunk for each thread."""

    name = "numpy"
    memoize = staticmethod(memoize)

    def count_chunks(self, calls: Sequence[Call], dtype: Any) -> int:
        """Into how many chunks the threads should cut the batch of these calls."""
        return count_chunks(calls, runner.LEAST_WORK)

    def link(self, program: Program, dtype: Any) -> Linked:
        """`program`, ready to run on arrays of `dtype`."""
        return runner.Runner(program, NumpyBackend())

    def copy(self, x: Array) -> Array:
        return layout.copy(x)

    def reshape(self, x: Array, shape: Shape) -> Array:
        is_flattening = len(shape) == 2 and x.ndim > 2 and min(x.shape[1:]) > 1
        if is_flattening and shape[0] == len(x) and layout.is_channels_last(x):
            x = layout.copy(x)  # NumPy would have to copy too, but on one thread
        return x.reshape(shape)

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        if not _is_supported(x, weight, bias):
            return super().conv(x, weight, bias, window, groups)
        if not mirror.is_profitable(x.shape[1], len(weight), window, groups):
            return channels_first(convolution.conv(pixels(x), weight, bias, window, groups))
        y = convolution.conv_input_grad(
            pixels(x), mirror.of_weight(weight), mirror.of_window(window), 1
        )
        return channels_first(y if bias is None else np.add(y, bias, out=y))

    def conv_input_grad(self, grad: Array, weight: Array, window: Window, groups: int) -> Array:
        if not _is_supported(grad, weight):
            return super().conv_input_grad(grad, weight, window, groups)
        if mirror.is_profitable_for_input_grad(weight.shape[1], len(weight), window, groups):
            return self.conv(grad, mirror.of_weight(weight), None, mirror.of_window(window), 1)
        x = convolution.conv_input_grad(pixels(grad), weight, window, groups)
        return channels_first(x)

    def conv_weight_grad(self, x: Array, grad: Array, window: Window, groups: int) -> Array:
        if not _is_supported(x, grad):
            return super().conv_weight_grad(x, grad, window, groups)
        if mirror.is_profitable(x.shape[1], grad.shape[1], window, groups):
            return mirror.of_weight(self.conv_weight_grad(grad, x, mirror.of_window(window), 1))
        return convolution.conv_weight_grad(pixels(x), pixels(grad), window, groups)

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        found = pooling.max_pool(pixels(x), window) if _is_supported(x) else None
        if found is None:
            return super().max_pool(x, window)
        return channels_first(found[0]), channels_first(found[1])

    def max_pool_grad(self, grad: Array, winners: Array, window: Window) -> Array:
        if not _is_supported(grad):
            return super().max_pool_grad(grad, winners, window)
        x = pooling.max_pool_grad(pixels(grad), pixels(winners), window)
        return channels_first(x)

    def sum_pool(self, x: Array, window: Window) -> Array:
        if not _is_supported(x) or window.cells > channels.LONGEST_SUM:
            return super().sum_pool(x, window)
        return channels_first(pooling.sum_pool(pixels(x), window))

    def spread(self, y: Array, window: Window) -> Array:
        if not _is_supported(y):
            return super().spread(y, window)
        return channels_first(pooling.spread(pixels(y), window))

    def channel_moments(self, x: Array) -> tuple[Array, Array]:
        if not _is_supported(x):
            return super().channel_moments(x)
        mean, variance = channels.moments(pixels(x))
        return mean, variance

    def batch_norm(self, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        if not _is_supported(x, mean, scale, bias):
            return super().batch_norm(x, mean, scale, bias)
        return channels_first(channels.batch_norm(pixels(x), mean, scale, bias))

    def batch_norm_grad(
        self, grad: Array, x: Array, mean: Array, inverse_std: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        if not _is_supported(x, grad, mean, inverse_std, weight):
            return super().batch_norm_grad(grad, x, mean, inverse_std, weight)
        grad, x, count = pixels(grad), pixels(x), x.size // x.shape[1]
        sums = channels.batch_norm_sums(grad, x, mean, inverse_std)
        per_channel = mean, inverse_std, weight * inverse_std, *sums
        return channels_first(channels.batch_norm_grad(grad, x, count, *per_channel)), *sums

    def sum(self, x: Array, axes: Shape) -> Array:
        if _is_large(x) and axes == other_axes(x) and layout.is_channels_last(x):
            return channels.sums(pixels(x))
        if (
            x.flags.c_contiguous
            and axes == tuple(range(x.ndim - len(axes), x.ndim))
            and _is_supported(x)
        ):
            return x.sum(axis=axes)  # along memory NumPy sums pairwise, which does not drift
        return super().sum(x, axes)

    def relu(self, x: Array) -> Array:
        if not _is_large(x):
            return super().relu(x)
        return _elementwise(elementwise.relu, x)

    def relu_grad(self, grad: Array, y: Array) -> Array:
        if not (_is_large(y) and _is_supported(y, grad) and grad.shape == y.shape):
            return super().relu_grad(grad, y)
        return _elementwise(elementwise.relu_grad, grad, y)

    def erf(self, x: Array) -> Array:
        return super().erf(x) if x.dtype == np.float64 else elementwise.erf(x)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.ndim == b.ndim == 2 and _is_supported(a, b):
            return blas.matmul(a, b)
        return super().matmul(a, b)

    def adam_step(
        self,
        param: Array,
        grad: Array,
        moments: Sequence[Array],
        betas: Sequence[float],
        step_size: float,
        eps: float,
        shrink: float,
    ) -> None:
        step = super().adam_step
        if _is_supported(param, grad, *moments) and all(map(layout.is_dense, (param, *moments))):
            step = elementwise.adam_step
            param, grad, moments = param.ravel(), grad.ravel(), [x.ravel() for x in moments]
        step(param, grad, moments, betas, step_size, eps, shrink)


def _is_supported(x: Array, *others: Array | None) -> bool:
    """Whether `x` is not empty, and all the arrays are float32 or all are float64."""
    is_alike = all(other is None or other.dtype == x.dtype for other in others)
    return is_alike and x.dtype.char in "fd" and x.size > 0


def _is_large(x: Array) -> bool:
    """Whether `x` repays the few microseconds that it takes to reach a tuned kernel."""
    return x.size >= 4096 and _is_supported(x)


def _elementwise(kernel: Any, *arrays: Array) -> Array:
    """Run `kernel(*flat arrays, out)` in the last array's memory order, and keep that order."""
    is_channels_last = layout.is_channels_last(arrays[-1])
    dense = list(map(pixels if is_channels_last else layout.dense, arrays))
    out = empty(dense[0].shape, dense[0].dtype)
    kernel(*map(np.ndarray.ravel, dense), out.ravel())
    return channels_first(out) if is_channels_last else out

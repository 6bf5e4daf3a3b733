"""The window kernels as plain loops, straight from their definitions: the oracle of the others."""

from collections.abc import Iterator

import numpy as np

from minidl.backend.base import Backend
from minidl.core import Array, Shape, Window


def _real_pixels(window: Window) -> Iterator[tuple[Shape, int, Shape]]:
    """`(output position, kernel offset, input position)` for every element that is not padding."""
    for output in np.ndindex(window.output_size):
        for number, offsets in enumerate(np.ndindex(window.kernel_size)):
            position = tuple(
                o * axis.stride + k * axis.dilation - axis.before
                for o, k, axis in zip(output, offsets, window.axes, strict=True)
            )
            if all(0 <= i < size for i, size in zip(position, window.input_size, strict=True)):
                yield output, number, position


def _groups(channels: int, filters: int, groups: int) -> list[tuple[slice, slice]]:
    """The input channels and the filters of each group."""
    c, f = channels // groups, filters // groups
    return [(slice(g * c, (g + 1) * c), slice(g * f, (g + 1) * f)) for g in range(groups)]


class ReferenceBackend(Backend):
    """Slow and evidently right. It visits one element of one window at a time."""

    name = "reference"

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        cols: Array = np.full((*x.shape[:2], window.cells, *window.output_size), pad_value, x.dtype)
        for output, offset, position in _real_pixels(window):
            cols[:, :, offset, *output] = x[:, :, *position]
        return cols

    def col2im(self, cols: Array, window: Window) -> Array:
        x: Array = np.zeros((*cols.shape[:2], *window.input_size), cols.dtype)
        for output, offset, position in _real_pixels(window):
            x[:, :, *position] += cols[:, :, offset, *output]
        return x

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        weight = weight.reshape(*weight.shape[:2], window.cells)
        y: Array = np.zeros((len(x), len(weight), *window.output_size), x.dtype)
        for channels, filters in _groups(x.shape[1], len(weight), groups):
            for output, offset, position in _real_pixels(window):
                y[:, filters, *output] += x[:, channels, *position] @ weight[filters, :, offset].T
        if bias is not None:
            for index, value in enumerate(bias):
                y[:, index] += value
        return y

    def conv_input_grad(self, grad: Array, weight: Array, window: Window, groups: int) -> Array:
        weight = weight.reshape(*weight.shape[:2], window.cells)
        x: Array = np.zeros((len(grad), weight.shape[1] * groups, *window.input_size), grad.dtype)
        for channels, filters in _groups(x.shape[1], len(weight), groups):
            for output, offset, position in _real_pixels(window):
                x[:, channels, *position] += grad[:, filters, *output] @ weight[filters, :, offset]
        return x

    def conv_weight_grad(self, x: Array, grad: Array, window: Window, groups: int) -> Array:
        weight: Array = np.zeros((grad.shape[1], x.shape[1] // groups, window.cells), x.dtype)
        for channels, filters in _groups(x.shape[1], len(weight), groups):
            for output, offset, position in _real_pixels(window):
                pixels = x[:, channels, *position]
                weight[filters, :, offset] += grad[:, filters, *output].T @ pixels
        return weight.reshape(*weight.shape[:2], *window.kernel_size)

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        y: Array = np.zeros((*x.shape[:2], *window.output_size), x.dtype)
        winners: Array = np.full(y.shape, -1)
        for output, offset, position in _real_pixels(window):
            value, best, best_offset = x[:, :, *position], y[:, :, *output], winners[:, :, *output]
            wins = (best_offset < 0) | (value > best) | (np.isnan(value) & ~np.isnan(best))
            best[wins], best_offset[wins] = value[wins], offset
        return y, winners.astype(np.min_scalar_type(window.cells - 1))

    def max_pool_grad(self, grad: Array, winners: Array, window: Window) -> Array:
        x: Array = np.zeros((*grad.shape[:2], *window.input_size), grad.dtype)
        for output, offset, position in _real_pixels(window):
            x[:, :, *position] += np.where(winners[:, :, *output] == offset, grad[:, :, *output], 0)
        return x

    def sum_pool(self, x: Array, window: Window) -> Array:
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        y: Array = np.zeros((*x.shape[:2], *window.output_size), wide)
        for output, _, position in _real_pixels(window):
            y[:, :, *output] += x[:, :, *position]
        return y.astype(x.dtype)

    def spread(self, y: Array, window: Window) -> Array:
        x: Array = np.zeros((*y.shape[:2], *window.input_size), y.dtype)
        for output, _, position in _real_pixels(window):
            x[:, :, *position] += y[:, :, *output]
        return x

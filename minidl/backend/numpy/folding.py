"""The input's gradient for a block of dense images: a product, and col2im to fold it up.

col2im is one slice addition for each kernel offset, and those cost as much as the product does. The
two ways here differ in how they keep the additions few and their runs long.
"""

import functools
import math

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout
from minidl.backend.cpu.blocks import block_length
from minidl.backend.cpu.memory import empty
from minidl.backend.numpy import columns
from minidl.shapes import ceil_div
from minidl.window import Axis, Window


class ByOffsets:
    """All the columns at once. With the images as their last axis, a run is a row of them all."""

    def __init__(self, weight: Array, window: Window, groups: int) -> None:
        self.window = window
        self.filters = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
        self.copies = math.prod(window.output_size) * weight[0].size * groups  # for one image

    def fill(self, x: Array, grad: Array) -> None:
        """Turn `grad`, `(n, *O, G * F)`, into `x`, `(n, *I, G * C)`."""
        window, (groups, depth, filters) = self.window, self.filters.shape
        rows = layout.gathered(grad.reshape(len(x), -1, grad.shape[-1]).swapaxes(0, 1))
        rows = rows.reshape(-1, groups, filters).transpose(1, 2, 0)  # (G, F, L*n)
        cols = empty((x.shape[-1], window.cells, *window.output_size, len(x)), x.dtype)
        np.matmul(self.filters, rows, out=cols.reshape(groups, depth, -1))
        total = empty((x.shape[-1], *window.input_size, len(x)), x.dtype)
        layout.fold(total, cols.swapaxes(0, 1), window)
        x[...] = total.swapaxes(0, -1)


class ByLines:
    """The product itself adds along the last axis, which leaves col2im only the others.

    The windows that cover position `w` of that axis lie side by side in `grad`. So one product
    of that slice, with the kernel offsets that fall on `w`, sums them all.
    """

    def __init__(self, weight: Array, window: Window) -> None:
        self.across, last = layout.without_last_axis(window), window.axes[-1]
        order, self.slices = _slices(last, len(weight))
        moved = weight.transpose(-1, 0, *range(2, weight.ndim - 1), 1)[order]  # (kW, F, *K, C)
        self.filters = moved.reshape(last.kernel * len(weight), -1)
        self.copies = 2 * math.prod(self.across.output_size) * last.size * self.filters.shape[1]

    def fill(self, x: Array, grad: Array) -> None:
        """Turn `grad`, `(n, *O, F)`, into `x`, `(n, *I, C)`."""
        lines, (width, channels) = grad.reshape(-1, math.prod(grad.shape[-2:])), x.shape[-2:]
        sums = empty((width, len(lines), self.filters.shape[1]), x.dtype)
        for position, (windows, elements) in zip(sums, self.slices, strict=True):
            np.matmul(lines[:, windows], self.filters[elements], out=position)
        by_element = sums.reshape(width, len(lines), -1, channels).swapaxes(0, 2)  # (K, n*O, W, C)
        cols = layout.gathered(by_element).reshape(-1, *grad.shape[:-2], width * channels)
        layout.fold(layout.lines(x), cols, self.across)


def choose(weight: Array, window: Window, x: Array, groups: int) -> ByOffsets | ByLines:
    """The faster way to fill the batch `x`."""
    last = window.axes[-1]
    has_lines = window.rank > 1 and groups == last.dilation == 1
    if has_lines and last.stride < last.kernel and x.shape[-1] >= columns.FEW_CHANNELS:
        across = layout.without_last_axis(window)
        images = block_length(len(x), 2 * across.cells * x[0].nbytes)
        if columns.is_tall(images * math.prod(across.output_size), x.shape[-1]):
            return ByLines(weight, window)
    return ByOffsets(weight, window, groups)


@functools.lru_cache(maxsize=256)
def _slices(axis: Axis, filters: int) -> tuple[list[int], list[tuple[slice, slice]]]:
    """An order of the kernel's offsets, and for each position its windows and their elements in it.

    From one window to the next, the element on a position goes down by the stride. Both slices
    count `filters` numbers to a step.
    """

    def run(start: int, count: int) -> slice:
        return slice(start * filters, (start + count) * filters)

    order = sorted(range(axis.kernel), key=lambda element: (element % axis.stride, -element))
    slices = []
    for position in range(axis.before, axis.before + axis.size):
        first = max(0, ceil_div(position - axis.kernel + 1, axis.stride))
        count = max(0, min(axis.windows, position // axis.stride + 1) - first)
        element = order.index(position - first * axis.stride) if count else 0
        slices.append((run(first, count), run(element, count)))
    return order, slices

"""The three products of convolution, each as `add_product` with other tables.

Images are dense `(N, *size, channels)`. C and F count one group's channels and filters.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout
from minidl.backend.cpu.blocks import PRODUCTS_A_BYTE, in_blocks, in_chunks
from minidl.backend.cpu.memory import empty
from minidl.backend.numba import depthwise, sparse
from minidl.backend.numba.channels import sums
from minidl.backend.numba.jit import kernel
from minidl.backend.numba.product import add_product, new_panel
from minidl.backend.numba.tables import offsets
from minidl.backend.numpy import convolution as blocked
from minidl.backend.numpy.depthwise import applies as is_depthwise
from minidl.shapes import ceil_div
from minidl.window import Window


def conv(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`(N, *I, channels)` to `(N, *O, filters)`."""
    filters = len(weight)
    matrix = weight.transpose(*range(2, weight.ndim), 1, 0).copy().reshape(-1)  # (K, C, filters)
    bias = np.zeros(filters, np.float32) if bias is None else layout.dense(bias)
    if is_depthwise(x.shape[-1], filters, groups):
        return depthwise.conv(x, matrix, bias, window)
    y = empty((len(x), *window.output_size, filters), np.float32)
    tables = offsets(window, x.shape[-1], filters, groups)

    def block(images: slice) -> None:
        source, target = _flat(layout.padded(x[images], window)), _flat(y[images])
        _forward(source, matrix, bias, target, x.shape[-1], groups, *tables[:4])

    def some_windows(image: Array, part: slice) -> None:
        rows = tables.starts[part], tables.outputs[part]
        _forward(image, matrix, bias, _flat(y), x.shape[-1], groups, 1, *rows, tables.elements)

    if len(x) > 1:
        _in_parts(block, len(x), weight.size, window)
    else:  # the threads share the windows of the one image
        chunk = functools.partial(some_windows, _flat(layout.padded(x, window)))
        in_chunks(chunk, y.size // filters, ceil_div(weight.size, PRODUCTS_A_BYTE))
    return y


@kernel
def _forward(
    x: Array,
    matrix: Array,
    bias: Array,
    y: Array,
    channels: int,
    groups: int,
    images: int,
    starts: Array,
    outputs: Array,
    elements: Array,
) -> None:
    """The windows are the rows, and their elements the depth."""
    panel, filters, windows = new_panel(), len(bias), len(starts) // images
    width = filters // groups
    for n in range(0, len(x), images):
        rows = starts[: (len(x) - n) * windows]
        for group in range(groups):
            source, first = x[n, group * (channels // groups) :], group * width
            right, out = matrix[first:], y[n, first:]
            add_product(
                source, rows, elements, right, filters, width, out, outputs, bias[first:], panel
            )


def conv_input_grad(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """`(N, *O, filters)` to `(N, *I, channels)`."""
    filters, channels = len(weight), weight.shape[1] * groups
    if is_depthwise(channels, filters, groups):
        return depthwise.conv_input_grad(grad, weight, window)
    if channels < 4 and len(grad) > 1:  # rows too short to fill a register
        return blocked.conv_input_grad(grad, weight, window, groups)
    matrix = layout.channels_last(weight).copy().reshape(-1)  # (filters, K, C)
    x = empty((len(grad), *window.input_size, channels), np.float32)
    tables = offsets(window, channels, filters, groups)
    skips_zeros = (
        sparse.is_profitable(grad, tables.run_length, groups) and np.isfinite(matrix).all()
    )

    def block(images: slice) -> None:
        target = x[images]
        if window.is_padded:
            target = empty((len(target), *layout.padded_size(window), channels), np.float32)
        arrays = _flat(grad[images]), matrix, _flat(target)
        if skips_zeros:
            sparse.scatter(*arrays, filters, tables.images, tables.starts, tables.runs)
        else:
            order = tables.scattered_starts, tables.scattered_outputs
            _scatter(*arrays, channels, filters, groups, tables.images, *order, tables.runs)
        if window.is_padded:
            x[images] = layout.unpadded(target, window)

    _in_parts(block, len(x), weight.size, window)
    return x


@kernel
def _scatter(
    grad: Array,
    matrix: Array,
    x: Array,
    channels: int,
    filters: int,
    groups: int,
    images: int,
    starts: Array,
    outputs: Array,
    runs: Array,
) -> None:
    """The filters are the depth. Adding each row straight onto its window is col2im."""
    panel, windows, depth = new_panel(), len(starts) // images, np.arange(filters // groups)
    column = len(matrix) // filters
    width, nothing = column // len(runs), panel[:0]
    for n in range(0, len(x), images):
        x[n : n + images] = 0
        rows = outputs[: (len(x) - n) * windows]
        for group in range(groups):
            source = grad[n, group * len(depth) :]
            for run in range(len(runs)):
                right = matrix[group * len(depth) * column + run * width :]
                out = x[n, group * (channels // groups) + runs[run] :]
                add_product(source, rows, depth, right, column, width, out, starts, nothing, panel)


def conv_weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The weight's gradient, `(filters, C, *kernel)`."""
    channels, filters = x.shape[-1], grad.shape[-1]
    shape = (*window.kernel_size, channels // groups, filters)
    tables = offsets(window, channels, filters, groups)

    skips_zeros = (
        sparse.is_profitable(grad, tables.run_length, groups) and np.isfinite(sums(x)).all()
    )

    def block(images: slice) -> Array:
        total = np.zeros(math.prod(shape), np.float32)
        if is_depthwise(channels, filters, groups):
            depthwise.add_weight_grad(x[images], grad[images], window, total)
            return total
        source, grads = _flat(layout.padded(x[images], window)), _flat(grad[images])
        if skips_zeros:
            sparse.correlate(
                source, grads, total, filters, tables.images, tables.starts, tables.runs
            )
        else:
            geometry = tables.images, tables.starts, tables.elements, tables.weight_rows
            _correlate(source, grads, total, channels, filters, groups, *geometry)
        return total

    total = _in_parts(block, len(x), math.prod(shape), window)
    if skips_zeros:
        return layout.channels_first(total.reshape(filters, *shape[:-1]))
    return total.reshape(shape).transpose(-1, -2, *range(window.rank))


@kernel
def _correlate(
    x: Array,
    grad: Array,
    total: Array,
    channels: int,
    filters: int,
    groups: int,
    images: int,
    starts: Array,
    elements: Array,
    weight_rows: Array,
) -> None:
    """The forward product, its tables swapped: the elements are the rows, the windows the depth."""
    panel, windows, width = new_panel(), len(starts) // images, filters // groups
    for n in range(0, len(x), images):
        depth = starts[: (len(x) - n) * windows]
        for group in range(groups):
            source, first = x[n, group * (channels // groups) :], group * width
            right, out = grad[n:].reshape(-1)[first:], total[first:]
            add_product(
                source, elements, depth, right, filters, width, out, weight_rows, panel[:0], panel
            )


def _flat(images: Array) -> Array:
    return images.reshape(len(images), -1)


def _in_parts(block: Callable[[slice], Array], batch: int, weights: int, window: Window) -> Array:
    """Share the batch out by its multiply-adds. Padded copies are made 32 images at a time."""
    cost = weights * math.prod(window.output_size)
    return in_blocks(block, batch, cost, cost * (32 if window.is_padded else batch))

"""Convolution as im2col + GEMM on one cache-sized block of images at a time.

Images here are dense `(N, *size, C)`. In each of G groups a block has M windows of K cells, and C
and F count one group's channels and filters. Backward rebuilds the columns instead of keeping them.
"""

import functools
import math

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned import layout
from minidl.backend.tuned.blas import single_threaded
from minidl.backend.tuned.blocks import in_blocks
from minidl.backend.tuned.memory import empty
from minidl.window import Shape, Window, span

THIN = 4  # with fewer channels than this, an image's rows are longer runs than a window's


def conv(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`(N, *I, channels)` to `(N, *O, filters)`."""
    if _output_is_far_thinner(weight.shape, window, groups):
        y = _fold(x, _mirrored_weight(weight), _mirrored(window), groups)
        return y if bias is None else np.add(y, bias, out=y)
    return _unfold(x, weight, bias, window, groups)


def conv_input_grad(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """`(N, *O, filters)` to `(N, *I, channels)`."""
    if _output_is_far_thinner(weight.shape, window, groups):
        return _unfold(grad, _mirrored_weight(weight), None, _mirrored(window), groups)
    return _fold(grad, weight, window, groups)


def conv_weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The weight's gradient, `(filters, C, *kernel)`."""
    shape = (grad.shape[-1], x.shape[-1] // groups, *window.kernel_size)
    if _output_is_far_thinner(shape, window, groups):
        return _mirrored_weight(conv_weight_grad(grad, x, _mirrored(window), groups))

    def block(images: slice) -> Array:
        columns = _im2col(x[images], window, groups)  # (G, M, K*C)
        return _by_group(grad[images], groups).swapaxes(1, 2) @ columns  # (G, F, K*C)

    with single_threaded:
        total = in_blocks(block, len(x), _image_bytes(x, window, grad.shape[-1]))
    return layout.channels_first(total.reshape(shape[0], *shape[2:], shape[1]))


def _unfold(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """im2col, then the product."""
    y = empty((len(x), *window.output_size, len(weight)), x.dtype)
    filters = layout.channels_last(weight).reshape(groups, len(weight) // groups, -1)
    filters = filters.swapaxes(1, 2)  # (G, K*C, F)
    row_of_biases = None if bias is None else np.tile(bias, window.output_size[-1])

    def block(images: slice) -> None:
        np.matmul(_im2col(x[images], window, groups), filters, out=_by_group(y[images], groups))
        if row_of_biases is not None:
            rows = y[images].reshape(-1, len(row_of_biases))
            rows += row_of_biases

    with single_threaded:
        in_blocks(block, len(x), _image_bytes(x, window, len(weight)))
    return y


def _im2col(images: Array, window: Window, groups: int) -> Array:
    """The matrices `(G, M, K*C)`, in whichever memory order copies the longest runs."""
    cells = layout.windows_of(layout.padded(images, window), window)  # (n, *O, *K, channels)
    channels, rank = images.shape[-1] // groups, window.rank
    cells = cells.reshape(*cells.shape[:-1], groups, channels)
    outputs, kernel = range(rank + 1), range(rank + 1, 2 * rank + 1)
    is_thin = channels < THIN
    order = (-2, *kernel, -1, *outputs) if is_thin else (-2, *outputs, *kernel, -1)
    cells = cells.transpose(order)
    columns = empty(cells.shape, images.dtype)
    np.copyto(columns, cells)
    if is_thin:
        return columns.reshape(groups, window.cells * channels, -1).swapaxes(1, 2)
    return columns.reshape(groups, -1, window.cells * channels)


def _fold(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """The product, then col2im: one slice addition for each kernel cell."""
    channels, cells = weight.shape[1], window.cells
    x = empty((len(grad), *window.input_size, channels * groups), grad.dtype)
    filters = weight.reshape(groups, -1, channels, cells)
    is_thin = channels < THIN
    filters = layout.copy(filters.transpose((0, 3, 2, 1) if is_thin else (3, 0, 1, 2)))

    def block(images: slice) -> None:
        rows, target = _by_group(grad[images], groups), x[images]  # (G, M, F)
        shape = (len(target), *window.output_size)
        if is_thin:
            columns = empty((groups, cells * channels, rows.shape[1]), x.dtype)
            np.matmul(filters.reshape(*columns.shape[:2], -1), rows.swapaxes(1, 2), out=columns)
            columns = columns.reshape(groups, cells, channels, *shape)
            columns = columns.transpose(1, *range(3, columns.ndim), 0, 2)
        else:
            columns = empty((cells, rows.shape[1], groups, channels), x.dtype)
            np.matmul(rows, filters, out=columns.swapaxes(1, 2))
            columns = columns.reshape(cells, *shape, groups, channels)
        target.fill(0)
        target = target.reshape(*target.shape[:-1], groups, channels)
        for column, (windows, positions) in zip(columns, window.overlaps, strict=True):
            covered = target[:, *positions]
            covered += column[:, *windows]

    with single_threaded:
        in_blocks(block, len(x), _image_bytes(x, window, len(weight)))
    return x


def _by_group(images: Array, groups: int) -> Array:
    """A view of `(n, *O, filters)` as `(G, M, F)`."""
    return images.reshape(-1, groups, images.shape[-1] // groups).swapaxes(0, 1)


def _image_bytes(x: Array, window: Window, filters: int) -> int:
    """The size of one image's columns and output."""
    return int(math.prod(window.output_size) * (window.cells * x.shape[-1] + filters) * x.itemsize)


# At stride one, the input's gradient is itself a convolution, with the kernel mirrored. So either
# side can be the one that is blown up into columns, and it pays to choose the thinner.


def _output_is_far_thinner(weight_shape: Shape, window: Window, groups: int) -> bool:
    return groups == 1 and 4 * weight_shape[0] <= weight_shape[1] and _can_mirror(window)


def _can_mirror(window: Window) -> bool:
    return all(
        axis.stride == 1 and max(pair) < span(axis.kernel, axis.dilation)
        for axis, pair in zip(window.axes, window.padding, strict=True)
    )


@functools.lru_cache(maxsize=256)
def _mirrored(window: Window) -> Window:
    reaches = [span(axis.kernel, axis.dilation) - 1 for axis in window.axes]
    padding = tuple((n - a, n - b) for n, (a, b) in zip(reaches, window.padding, strict=True))
    size, kernel, stride = window.output_size, window.kernel_size, window.stride
    return Window(size, kernel, stride, padding, window.dilation, window.input_size)


def _mirrored_weight(weight: Array) -> Array:
    return np.flip(weight.swapaxes(0, 1), tuple(range(2, weight.ndim)))

"""Convolution as im2col + GEMM on one cache-sized block of images at a time.

Images here are dense `(N, *size, C)`. In each of G groups a block has M windows of K cells, and C
and F count one group's channels and filters. Backward rebuilds the columns instead of keeping them.
"""

import math

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned import depthwise, layout
from minidl.backend.tuned.blas import single_threaded
from minidl.backend.tuned.blocks import in_blocks
from minidl.backend.tuned.memory import empty
from minidl.window import Window

SHORTEST_RUN = 8  # if a window's runs are shorter, it is faster to copy along the image's rows


def conv(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`(N, *I, channels)` to `(N, *O, filters)`: im2col, then the product."""
    if depthwise.applies(x.shape[-1], len(weight), groups):
        return depthwise.conv(x, weight, bias, window)
    y = empty((len(x), *window.output_size, len(weight)), x.dtype)
    filters = layout.channels_last(weight).reshape(groups, len(weight) // groups, -1)
    filters = filters.swapaxes(1, 2)  # (G, K*C, F)
    biases = None if bias is None else layout.for_each_pixel(bias, y)

    def block(images: slice) -> None:
        np.matmul(_im2col(x[images], window, groups), filters, out=_by_group(y[images], groups))
        if biases is not None:
            rows = y[images].reshape(-1, len(biases))
            rows += biases

    with single_threaded:
        in_blocks(block, len(x), _image_bytes(x, window, len(weight)))
    return y


def conv_weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The weight's gradient, `(filters, C, *kernel)`: im2col again, and a product over windows."""
    if depthwise.applies(x.shape[-1], grad.shape[-1], groups):
        return depthwise.conv_weight_grad(x, grad, window)

    def block(images: slice) -> Array:
        return _im2col(x[images], window, groups).swapaxes(1, 2) @ _by_group(grad[images], groups)

    with single_threaded:
        total = in_blocks(block, len(x), _image_bytes(x, window, grad.shape[-1]))  # (G, K*C, F)
    shape = (grad.shape[-1], *window.kernel_size, x.shape[-1] // groups)
    return layout.channels_first(total.swapaxes(1, 2).reshape(shape))


def conv_input_grad(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """`(N, *O, filters)` to `(N, *I, channels)`: the product, then col2im.

    col2im is one slice addition for each kernel cell. With a block's images as the last axis,
    each addition runs along a row of all of them at once.
    """
    channels = weight.shape[1] * groups
    if depthwise.applies(channels, len(weight), groups):
        return depthwise.conv_input_grad(grad, weight, window)
    x = empty((len(grad), *window.input_size, channels), grad.dtype)
    filters = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)  # (G, C*K, F)

    def block(images: slice) -> None:
        slopes = grad[images].reshape(-1, grad[0].size // len(weight), len(weight)).swapaxes(0, 1)
        rows = empty(slopes.shape, x.dtype)  # (L, n, filters)
        layout.copy_runs(rows, slopes)
        columns = empty((channels, window.cells, *window.output_size, rows.shape[1]), x.dtype)
        product = columns.reshape(*filters.shape[:2], -1)  # (G, C*K, M)
        np.matmul(filters, _by_group(rows, groups).swapaxes(1, 2), out=product)

        total = empty((channels, *window.input_size, rows.shape[1]), x.dtype)
        total.fill(0)
        with np.errstate():  # which also puts the buffer's size back
            # NumPy copies runs that are shorter than its buffer. Long ones are best left alone.
            np.setbufsize(256 if math.prod(columns.shape[-2:]) >= 128 else 1024)
            for cell, (windows, positions) in enumerate(window.overlaps):
                covered = total[:, *positions]
                covered += columns[:, cell, *windows]
        x[images] = total.swapaxes(0, -1)

    with single_threaded:
        in_blocks(block, len(x), _image_bytes(x, window, len(weight)))
    return x


def _im2col(images: Array, window: Window, groups: int) -> Array:
    """The matrices `(G, M, K*C)`, in whichever memory order copies the longest runs."""
    cells = layout.windows_of(layout.padded(images, window), window)  # (n, *O, *K, channels)
    channels, rank = images.shape[-1] // groups, window.rank
    cells = cells.reshape(*cells.shape[:-1], groups, channels)
    outputs, kernel = range(rank + 1), range(rank + 1, 2 * rank + 1)
    has_dense_rows = groups == window.dilation[-1] == 1
    is_thin = channels * (window.kernel_size[-1] if has_dense_rows else 1) < SHORTEST_RUN
    cells = cells.transpose((-2, *kernel, -1, *outputs) if is_thin else (-2, *outputs, *kernel, -1))
    if has_dense_rows and not is_thin:
        cells = cells.reshape(*cells.shape[:-2], -1)  # a kernel row is one run
    columns = empty(cells.shape, images.dtype)
    layout.copy_runs(columns, cells)
    if is_thin:
        return columns.reshape(groups, window.cells * channels, -1).swapaxes(1, 2)
    return columns.reshape(groups, -1, window.cells * channels)


def _by_group(images: Array, groups: int) -> Array:
    """A view of `(n, *O, filters)` as `(G, M, F)`."""
    return images.reshape(-1, groups, images.shape[-1] // groups).swapaxes(0, 1)


def _image_bytes(x: Array, window: Window, filters: int) -> int:
    """The size of one image's columns and output."""
    return int(math.prod(window.output_size) * (window.cells * x.shape[-1] + filters) * x.itemsize)

"""Convolution as im2col + GEMM on one cache-sized block of images at a time.

Images here are dense `(N, *size, channels)`. In each of G groups, C and F count the channels and
the filters. Backward rebuilds the columns instead of keeping them.
"""

import math

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned import columns, depthwise, layout
from minidl.backend.tuned.blas import single_threaded
from minidl.backend.tuned.blocks import in_blocks
from minidl.backend.tuned.memory import empty
from minidl.window import Window


def conv(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`(N, *I, channels)` to `(N, *O, filters)`: im2col, then the product."""
    if depthwise.applies(x.shape[-1], len(weight), groups):
        return depthwise.conv(x, weight, bias, window)
    y = empty((len(x), *window.output_size, len(weight)), x.dtype)
    im2col = columns.choose(window, x.shape, len(weight), groups)
    filters = weight.transpose(im2col.weight_axes).reshape(groups, 1, len(weight) // groups, -1)
    filters = filters.swapaxes(2, 3)  # (G, 1, K*C, F)
    biases = None if bias is None else layout.for_each_pixel(bias, y)

    def block(images: slice) -> None:
        np.matmul(im2col.of(x[images]), filters, out=im2col.beside(y[images]))
        if biases is not None:
            rows = y[images].reshape(-1, len(biases))
            rows += biases

    with single_threaded:
        in_blocks(block, len(x), im2col.copies * x.itemsize + y[0].nbytes)
    return y


def conv_weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The weight's gradient, `(filters, C, *kernel)`: im2col again, and a product over windows."""
    if depthwise.applies(x.shape[-1], grad.shape[-1], groups):
        return depthwise.conv_weight_grad(x, grad, window)
    im2col = columns.choose(window, x.shape, grad.shape[-1], groups)

    def block(images: slice) -> Array:
        products = im2col.beside(grad[images]).swapaxes(2, 3) @ im2col.of(x[images])
        return products.sum(axis=1)  # (G, F, K*C)

    with single_threaded:
        total = in_blocks(block, len(x), im2col.copies * x.itemsize + grad[0].nbytes)
    weight_grad = np.empty((grad.shape[-1], x.shape[-1] // groups, *window.kernel_size), x.dtype)
    reordered = weight_grad.transpose(im2col.weight_axes)
    reordered[...] = total.reshape(reordered.shape)
    return weight_grad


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
        cols = empty((channels, *window.kernel_size, *window.output_size, rows.shape[1]), x.dtype)
        by_group = rows.reshape(-1, groups, len(weight) // groups).transpose(1, 2, 0)
        np.matmul(filters, by_group, out=cols.reshape(*filters.shape[:2], -1))  # (G, C*K, L*n)
        x[images] = _col2im(cols, window).swapaxes(0, -1)

    image_bytes = grad[0].nbytes * (1 + window.cells * channels / len(weight))
    with single_threaded:
        in_blocks(block, len(x), int(image_bytes))
    return x


def _col2im(cols: Array, window: Window) -> Array:
    """`(channels, *kernel, *O, n)` to `(channels, *I, n)`."""
    cols = cols.reshape(len(cols), window.cells, *cols.shape[window.rank + 1 :])
    total = empty((len(cols), *window.input_size, cols.shape[-1]), cols.dtype)
    total.fill(0)
    with np.errstate():  # which also puts the buffer's size back
        # NumPy copies runs that are shorter than its buffer. Long ones are best left alone.
        np.setbufsize(256 if math.prod(cols.shape[-2:]) >= 128 else 1024)
        for cell, (windows, positions) in enumerate(window.overlaps):
            covered = total[:, *positions]
            covered += cols[:, cell, *windows]
    return total

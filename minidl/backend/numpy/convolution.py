"""Convolution as im2col + GEMM on one cache-sized block of images at a time.

Images here are dense `(N, *size, channels)`. In each of G groups, C and F count the channels and
the filters. Backward rebuilds the columns instead of keeping them.
"""

from collections.abc import Callable

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout
from minidl.backend.cpu.blas import multiply, single_threaded
from minidl.backend.cpu.blocks import in_blocks
from minidl.backend.cpu.memory import empty
from minidl.backend.numpy import columns, depthwise, folding
from minidl.window import Window


def conv(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`(N, *I, channels)` to `(N, *O, filters)`: im2col, then the product."""
    if depthwise.applies(x.shape[-1], len(weight), groups):
        return depthwise.conv(x, weight, bias, window)
    y = empty((len(x), *window.output_size, len(weight)), x.dtype)
    im2col = columns.choose(window, x, len(weight), groups)
    filters = weight.transpose(im2col.weight_axes).reshape(groups, 1, len(weight) // groups, -1)
    filters = filters.swapaxes(2, 3)  # (G, 1, K*C, F)
    biases = None if bias is None else layout.for_each_pixel(bias, y)

    def block(images: slice) -> None:
        np.matmul(im2col.of(x[images]), filters, out=im2col.output_view(y[images]))
        if biases is not None:
            rows = y[images].reshape(-1, len(biases))
            rows += biases

    _in_blocks(block, y, im2col.copies, im2col.depth)
    return y


def conv_weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The weight's gradient, `(filters, C, *kernel)`: im2col again, and a product over windows."""
    if depthwise.applies(x.shape[-1], grad.shape[-1], groups):
        return depthwise.conv_weight_grad(x, grad, window)
    im2col = columns.choose(window, x, grad.shape[-1], groups)

    def block(images: slice) -> Array:
        grads = im2col.output_view(grad[images]).swapaxes(2, 3)  # (G, P, F, M)
        products = empty((*grads.shape[:3], im2col.depth), x.dtype)
        return multiply(grads, im2col.of(x[images]), products).sum(axis=1)  # (G, F, K*C)

    total = _in_blocks(block, grad, im2col.copies, im2col.depth)
    weight_grad = np.empty((grad.shape[-1], x.shape[-1] // groups, *window.kernel_size), x.dtype)
    reordered = weight_grad.transpose(im2col.weight_axes)
    reordered[...] = total.reshape(reordered.shape)
    return weight_grad


def conv_input_grad(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """`(N, *O, filters)` to `(N, *I, channels)`: the product, then col2im."""
    channels = weight.shape[1] * groups
    if depthwise.applies(channels, len(weight), groups):
        return depthwise.conv_input_grad(grad, weight, window)
    x = empty((len(grad), *window.input_size, channels), grad.dtype)
    col2im = folding.choose(weight, window, x, groups)
    depth = weight[0].size
    _in_blocks(lambda images: col2im.fill(x[images], grad[images]), grad, col2im.copies, depth)
    return x


def _in_blocks(block: Callable[[slice], Array], outputs: Array, copies: int, depth: int) -> Array:
    """Each image needs `copies` numbers of scratch, and each of its `outputs` `depth` products."""
    elements = outputs.size // len(outputs)
    with single_threaded:
        return in_blocks(
            block, len(outputs), (copies + elements) * outputs.itemsize, products=elements * depth
        )

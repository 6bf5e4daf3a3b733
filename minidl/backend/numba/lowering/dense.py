"""Instructions for dense layers, and for products of stacks of matrices.

With few rows, the threads divide a dense layer's weight. With many, as when each token or pixel is
a row, the layer is a convolution whose kernel has one offset.
"""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, Each
from minidl.backend.numba.kernels import products
from minidl.backend.numba.lowering import convolution, gemm
from minidl.backend.numba.lowering.elementwise import Value, computed
from minidl.backend.numba.views import View
from minidl.core import Array, Window, sliding

MANY_ROWS = 512


def linear(code: Assembler, x: Value, weight: View, bias: Any, relu: bool = False) -> View:
    x, y = computed(code, x, (0, 1)), code.new((x.shape[0], weight.shape[0]), (0, 1))
    if window := _window(code, x):
        signals = _signal(code, y), _signal(code, x)
        convolution.conv(code, *signals, weight, bias, window, 1, relu=relu)
    else:
        gemm.dots(code, y, x, weight, bias, relu)
    return y


def linear_weight_grad(code: Assembler, x: Value, grad: Value) -> View:
    x, grad = computed(code, x, (0, 1)), computed(code, grad, (0, 1))
    (rows, filters), weight = grad.shape, code.new((grad.shape[1], x.shape[1]))
    if window := _window(code, x):
        convolution.conv_weight_grad(code, weight, _signal(code, x), _signal(code, grad), window, 1)
    else:
        gemm.product(code, weight, grad, np.arange(filters), np.arange(rows) * filters, x)
    return weight


def matmul(code: Assembler, a: Value, b: Value) -> View:
    if len(a.shape) > 2 or len(b.shape) > 2:
        return _stacked(code, computed(code, a), b)
    (rows, depth), weight = a.shape, computed(code, b)
    a, y = computed(code, a, (0, 1)), code.new((rows, b.shape[1]), (0, 1))
    if window := _window(code, a):
        convolution.conv_input_grad(code, _signal(code, y), _signal(code, a), weight, window, 1)
    else:
        gemm.product(code, y, a, np.arange(rows) * depth, np.arange(depth), weight)
    return y


def _window(code: Assembler, x: View) -> Window | None:
    """The window that takes an image's rows one by one, if there are many rows."""
    has_many = x.shape[0] > code.batch or x.shape[0] >= MANY_ROWS
    return sliding("linear", (x.shape[0] // code.batch,), 1) if has_many else None


def _signal(code: Assembler, x: View) -> View:
    """`(rows, C)` as `(N, C, rows of an image)`."""
    return x.showing(x.array.reshape(code.batch, -1, x.shape[1]).swapaxes(1, 2))


def _stacked(code: Assembler, a: View, b: Value) -> View:
    """The tables follow any strides, but the rows of `b` have to be dense."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = computed(code, b)
    if b.shape[-1] > 1 and b.strides[-1] != 1:
        b = computed(code, b, tuple(range(b.array.ndim)))
    (rows, depth), width = a.shape[-2:], b.shape[-1]
    y = code.new((*stack, rows, width), range(len(stack) + 2))
    a, b = a.broadcast((*stack, rows, depth)), b.broadcast((*stack, depth, width))
    images, count = code.tile(a, b, y), stack[0] // code.batch
    indices = np.indices((images[1] * count, *stack[1:])).reshape(len(stack), -1).T
    starts = indices @ np.array([x.strides[:-2] for x in (a, b, y)]).T

    def along(x: View, axis: int) -> Array:
        return np.arange(x.shape[axis]) * x.strides[axis]

    code.emit(
        products.outer_products(*gemm.tile_shape(width)),
        *(a, along(a, -2), rows, along(a, -1), depth, b, along(b, -2), width, y, along(y, -2)),
        *(None, products.SET, Each(len(starts) // images[1]), starts),
        writes=[y],
        images=images,
    )
    return y

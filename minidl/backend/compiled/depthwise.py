"""Convolution in which each channel has one filter of its own.

That is no matrix product worth the name, so the lanes run over the channels, as in pooling.
"""

from minidl.backend.base import Array
from minidl.backend.compiled.jit import kernel
from minidl.backend.compiled.lanes import WIDTH, load, multiply_add, single, store
from minidl.backend.compiled.tables import pixels_of_cells
from minidl.backend.tuned.blocks import in_shares
from minidl.backend.tuned.memory import empty
from minidl.window import Window


def conv(x: Array, taps: Array, bias: Array, window: Window) -> Array:
    """`(N, *I, C)` with a flat weight `(K, C)` to `(N, *O, C)`."""
    y, table = empty((len(x), *window.output_size, len(bias)), x.dtype), pixels_of_cells(window)
    source, target = x.reshape(len(x), -1), y.reshape(len(x), -1)
    in_shares(
        lambda part: _forward(source[part], taps, bias, target[part], table),
        len(x),
        window.cells * y[0].nbytes,
    )
    return y


@kernel
def _forward(x: Array, taps: Array, bias: Array, y: Array, table: Array) -> None:
    zero, channels = single(0), len(bias)
    for n in range(len(x)):
        image, out = x[n], y[n]
        for window in range(len(table)):
            for c in range(0, channels, WIDTH):
                count = channels - c
                total = load(zero, bias, c, count)
                for cell in range(table.shape[1]):
                    pixel = table[window, cell]
                    if pixel >= 0:
                        value = load(zero, image, pixel * channels + c, count)
                        tap = load(zero, taps, cell * channels + c, count)
                        total = multiply_add(value, tap, total)
                store(total, out, window * channels + c, count)


def conv_input_grad(grad: Array, weight: Array, window: Window) -> Array:
    """`(N, *O, C)` with a weight `(C, 1, *kernel)` to `(N, *I, C)`."""
    x = empty((len(grad), *window.input_size, len(weight)), grad.dtype)
    taps, table = weight.reshape(len(weight), -1).T.flatten(), pixels_of_cells(window)
    source, target = grad.reshape(len(x), -1), x.reshape(len(x), -1)
    in_shares(
        lambda part: _scatter(source[part], taps, target[part], table),
        len(x),
        window.cells * grad[0].nbytes,
    )
    return x


@kernel
def _scatter(grad: Array, taps: Array, x: Array, table: Array) -> None:
    zero, channels = single(0), len(taps) // table.shape[1]
    for n in range(len(x)):
        slopes, out = grad[n], x[n]
        out[:] = 0
        for window in range(len(table)):
            for c in range(0, channels, WIDTH):
                count = channels - c
                slope = load(zero, slopes, window * channels + c, count)
                for cell in range(table.shape[1]):
                    pixel = table[window, cell]
                    if pixel >= 0:
                        tap = load(zero, taps, cell * channels + c, count)
                        so_far = load(zero, out, pixel * channels + c, count)
                        store(multiply_add(slope, tap, so_far), out, pixel * channels + c, count)


def add_weight_grad(x: Array, grad: Array, window: Window, total: Array) -> None:
    """Add these images' gradient to a flat weight `(K, C)`."""
    _correlate(x.reshape(len(x), -1), grad.reshape(len(x), -1), total, pixels_of_cells(window))


@kernel
def _correlate(x: Array, grad: Array, total: Array, table: Array) -> None:
    zero, channels = single(0), len(total) // table.shape[1]
    for n in range(len(x)):
        image, slopes = x[n], grad[n]
        for cell in range(table.shape[1]):
            for c in range(0, channels, WIDTH):
                count, partial = channels - c, zero
                for window in range(len(table)):
                    pixel = table[window, cell]
                    if pixel >= 0:
                        value = load(zero, image, pixel * channels + c, count)
                        slope = load(zero, slopes, window * channels + c, count)
                        partial = multiply_add(value, slope, partial)
                position = cell * channels + c
                store(partial + load(zero, total, position, count), total, position, count)

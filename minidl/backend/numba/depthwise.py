"""Convolution in which each channel has one filter of its own.

That is no matrix product worth the name, so the lanes run over the channels, as in pooling.
"""

from minidl.backend.base import Array
from minidl.backend.cpu.blocks import in_chunks
from minidl.backend.cpu.memory import empty
from minidl.backend.numba.jit import kernel
from minidl.backend.numba.lanes import WIDTH, load, multiply_add, single, store
from minidl.backend.numba.tables import pixels_of_windows
from minidl.window import Window


def conv(x: Array, taps: Array, bias: Array, window: Window) -> Array:
    """`(N, *I, C)` with a flat weight `(K, C)` to `(N, *O, C)`."""
    y, table = empty((len(x), *window.output_size, len(bias)), x.dtype), pixels_of_windows(window)
    source, target = x.reshape(len(x), -1), y.reshape(len(x), -1)
    in_chunks(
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
                for element in range(table.shape[1]):
                    pixel = table[window, element]
                    if pixel >= 0:
                        value = load(zero, image, pixel * channels + c, count)
                        tap = load(zero, taps, element * channels + c, count)
                        total = multiply_add(value, tap, total)
                store(total, out, window * channels + c, count)


def conv_input_grad(grad: Array, weight: Array, window: Window) -> Array:
    """`(N, *O, C)` with a weight `(C, 1, *kernel)` to `(N, *I, C)`."""
    x = empty((len(grad), *window.input_size, len(weight)), grad.dtype)
    taps, table = weight.reshape(len(weight), -1).T.flatten(), pixels_of_windows(window)
    source, target = grad.reshape(len(x), -1), x.reshape(len(x), -1)
    in_chunks(
        lambda part: _scatter(source[part], taps, target[part], table),
        len(x),
        window.cells * grad[0].nbytes,
    )
    return x


@kernel
def _scatter(grad: Array, taps: Array, x: Array, table: Array) -> None:
    zero, channels = single(0), len(taps) // table.shape[1]
    for n in range(len(x)):
        grads, out = grad[n], x[n]
        out[:] = 0
        for window in range(len(table)):
            for c in range(0, channels, WIDTH):
                count = channels - c
                gradient = load(zero, grads, window * channels + c, count)
                for element in range(table.shape[1]):
                    pixel = table[window, element]
                    if pixel >= 0:
                        tap = load(zero, taps, element * channels + c, count)
                        so_far = load(zero, out, pixel * channels + c, count)
                        store(multiply_add(gradient, tap, so_far), out, pixel * channels + c, count)


def add_weight_grad(x: Array, grad: Array, window: Window, total: Array) -> None:
    """Add these images' gradient to a flat weight `(K, C)`."""
    _correlate(x.reshape(len(x), -1), grad.reshape(len(x), -1), total, pixels_of_windows(window))


@kernel
def _correlate(x: Array, grad: Array, total: Array, table: Array) -> None:
    zero, channels = single(0), len(total) // table.shape[1]
    for n in range(len(x)):
        image, grads = x[n], grad[n]
        for element in range(table.shape[1]):
            for c in range(0, channels, WIDTH):
                count, partial = channels - c, zero
                for window in range(len(table)):
                    pixel = table[window, element]
                    if pixel >= 0:
                        value = load(zero, image, pixel * channels + c, count)
                        gradient = load(zero, grads, window * channels + c, count)
                        partial = multiply_add(value, gradient, partial)
                position = element * channels + c
                store(partial + load(zero, total, position, count), total, position, count)

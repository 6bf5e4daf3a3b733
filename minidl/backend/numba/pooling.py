"""Pooling of dense `(N, *size, C)` in one pass, with the lanes over the channels; and im2col."""

import math
from typing import Any

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout
from minidl.backend.cpu.blocks import in_row_chunks
from minidl.backend.cpu.memory import empty
from minidl.backend.numba.jit import kernel
from minidl.backend.numba.lanes import WIDTH, if_beats, if_equal, load, single, store
from minidl.backend.numba.tables import pixels_of_windows
from minidl.window import Window


def _run(function: Any, arrays: list[Array], window: Window, *options: Any) -> None:
    """Share the images out, each as one flat row."""
    rows = [array.reshape(len(array), -1) for array in arrays]
    in_row_chunks(function, rows, pixels_of_windows(window), *options)


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """The maxima, and their elements' numbers: as floats, so that they fit the same lanes."""
    shape = (len(x), *window.output_size, x.shape[-1])
    y, argmax = empty(shape, np.float32), empty(shape, np.float32)
    _run(_max_pool, [x, y, argmax], window)
    return y, argmax


@kernel
def _max_pool(x: Array, y: Array, argmax: Array, table: Array) -> None:
    zero, channels = single(0), y.shape[1] // len(table)
    for n in range(len(x)):
        image, maxima, numbers = x[n], y[n], argmax[n]
        for window in range(len(table)):
            first = 0
            while table[window, first] < 0:
                first += 1
            for c in range(0, channels, WIDTH):
                # Lanes beyond the channels are junk, which the next window's results overwrite.
                position = table[window, first] * channels + c
                best, best_offset = (
                    load(zero, image, position, len(image) - position),
                    single(first),
                )
                for element in range(first + 1, table.shape[1]):
                    position = table[window, element] * channels + c
                    if position >= 0:
                        value = load(zero, image, position, len(image) - position)
                        best_offset = if_beats(value, best, single(element), best_offset)
                        best = if_beats(value, best, value, best)
                position = window * channels + c
                store(best, maxima, position, len(maxima) - position)
                store(best_offset, numbers, position, len(maxima) - position)


def max_pool_grad(grad: Array, argmax: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    return _place(grad, argmax.astype(np.float32, copy=False), window, only_argmax=True)


def spread(y: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    return _place(y, y, window, only_argmax=False)


def _place(y: Array, argmax: Array, window: Window, only_argmax: bool) -> Array:
    x = empty((len(y), *window.input_size, y.shape[-1]), np.float32)
    _run(_add_to_elements, [y, argmax, x], window, only_argmax, layout.tiles_input(window))
    return x


@kernel
def _add_to_elements(
    y: Array, argmax: Array, x: Array, table: Array, only_argmax: bool, tiles: bool
) -> None:
    zero, channels = single(0), y.shape[1] // len(table)
    for n in range(len(x)):
        values, numbers, out = y[n], argmax[n], x[n]
        if not tiles:
            out[:] = 0
        for window in range(len(table)):
            for c in range(0, channels, WIDTH):
                count = channels - c
                value = load(zero, values, window * channels + c, count)
                best_offset = load(zero, numbers, window * channels + c, count)
                for element in range(table.shape[1]):
                    pixel = table[window, element]
                    if pixel >= 0:
                        term = (
                            if_equal(best_offset, single(element), value, zero)
                            if only_argmax
                            else value
                        )
                        if not tiles:
                            term = term + load(zero, out, pixel * channels + c, count)
                        store(term, out, pixel * channels + c, count)


def sum_pool(x: Array, window: Window) -> Array:
    """`(N, *I, C)` to `(N, *O, C)`."""
    y = empty((len(x), *window.output_size, x.shape[-1]), np.float32)
    _run(_sum_pool, [x, y], window)
    return y


@kernel
def _sum_pool(x: Array, y: Array, table: Array) -> None:
    zero, channels = single(0), y.shape[1] // len(table)
    for n in range(len(x)):
        image, sums = x[n], y[n]
        for window in range(len(table)):
            for c in range(0, channels, WIDTH):
                total = zero
                for element in range(table.shape[1]):
                    pixel = table[window, element]
                    if pixel >= 0:
                        total = total + load(zero, image, pixel * channels + c, channels - c)
                store(total, sums, window * channels + c, channels - c)


def im2col(x: Array, window: Window, pad_value: float) -> Array:
    """Dense, channels-first `(N, C, *I)` to `(N, C, K, *O)`."""
    cols = empty((*x.shape[:2], window.cells, *window.output_size), np.float32)
    planes = math.prod(x.shape[:2])
    _run(_im2col, [x.reshape(planes, -1), cols.reshape(planes, -1)], window, float(pad_value))
    return cols


@kernel
def _im2col(x: Array, cols: Array, table: Array, pad_value: float) -> None:
    for plane in range(len(x)):
        for element in range(table.shape[1]):
            for window in range(len(table)):
                pixel = table[window, element]
                cols[plane, element * len(table) + window] = (
                    x[plane, pixel] if pixel >= 0 else pad_value
                )


def col2im(cols: Array, window: Window) -> Array:
    """Dense, channels-first `(N, C, K, *O)` to `(N, C, *I)`."""
    x = empty((*cols.shape[:2], *window.input_size), np.float32)
    planes = math.prod(x.shape[:2])
    _run(_col2im, [cols.reshape(planes, -1), x.reshape(planes, -1)], window)
    return x


@kernel
def _col2im(cols: Array, x: Array, table: Array) -> None:
    for plane in range(len(x)):
        values, image = cols[plane], x[plane]
        image[:] = 0
        for element in range(table.shape[1]):
            for window in range(len(table)):
                pixel = table[window, element]
                if pixel >= 0:
                    image[pixel] += values[element * len(table) + window]

"""A window's geometry as tables of flat positions, so that one kernel serves every rank."""

import functools
import math

import numpy as np

from minidl.core import Array, Shape, Window


def padded_size(window: Window) -> Shape:
    """The spatial size that holds every pixel of every window."""
    return tuple(n + sum(pair) for n, pair in zip(window.input_size, window.margins, strict=True))


def pixels_of_windows(window: Window) -> Array:
    """`(L, K)`: the pixel on which each offset of each window lies, or -1 for padding."""
    pixels = np.zeros((1, 1), np.int64)
    for axis in window.axes:
        places = _grid((axis.windows, axis.stride), (axis.kernel, axis.dilation)) - axis.before
        places = places.reshape(axis.windows, 1, axis.kernel)
        so_far = pixels[:, None, :, None]
        is_real = (so_far >= 0) & (places >= 0) & (places < axis.size)
        pixels = np.where(is_real, so_far * axis.size + places, -1)
        pixels = pixels.reshape(len(pixels) * axis.windows, -1)
    return pixels


def windows_by_offset(window: Window) -> Array:
    """`(pixels, K)`: the window in which each pixel has each offset, or -1 if there is none."""
    pixels = pixels_of_windows(window)
    table = np.full((math.prod(window.input_size) + 1, window.cells), -1)  # a row for padding
    table[pixels, np.arange(window.cells)] = np.arange(len(pixels))[:, None]
    return table[:-1]


def windows_of_pixels(window: Window) -> tuple[Array, Array]:
    """Each pixel's windows, filled up with -1, and its offset in each: both `(pixels, most)`."""
    pixels = pixels_of_windows(window).ravel()
    entries = np.argsort(pixels, kind="stable")[np.count_nonzero(pixels < 0) :]
    counts = np.bincount(pixels[entries], minlength=math.prod(window.input_size))
    table = np.full((len(counts), max(1, counts.max())), -window.cells)
    table[np.arange(table.shape[1]) < counts[:, None]] = entries
    return table // window.cells, table % window.cells


def offsets(window: Window, images: int, channels: int, groups: int) -> tuple[Array, ...]:
    """A convolution's three tables of positions in a few dense, padded images `(n, *size, C)`.

    They say where each window starts, where each entry of im2col's column lies from that start, and
    where each run of that column begins that is dense in memory.
    """
    size = padded_size(window)
    steps = [channels * math.prod(size[axis + 1 :]) for axis in range(window.rank)]
    axes = list(zip(window.axes, steps, strict=True))
    starts = _grid((images, steps[0] * size[0]), *[(a.windows, a.stride * s) for a, s in axes])
    column = _grid(*[(a.kernel, a.dilation * s) for a, s in axes], (channels // groups, 1))
    has_dense_rows = groups == 1 and window.dilation[-1] == 1
    run = channels * window.kernel_size[-1] if has_dense_rows else channels // groups
    return starts, column, column[::run].copy()


def _grid(*axes: tuple[int, int]) -> Array:
    """The flat positions along axes that are given as `(length, step)`."""
    return functools.reduce(np.add.outer, [np.arange(n) * step for n, step in axes]).ravel()

"""Pooling of dense `(N, *size, C)`: a few passes for each kernel cell, on one block at a time."""

import math
from collections.abc import Callable

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned import layout
from minidl.backend.tuned.blocks import in_blocks
from minidl.backend.tuned.memory import empty
from minidl.window import Window


def max_pool(x: Array, window: Window) -> tuple[Array, Array] | None:
    """The maxima and their cells; None if one is NaN or -inf, which need the textbook's care."""
    y = empty((len(x), *window.output_size, x.shape[-1]), x.dtype)
    winners = empty(y.shape, np.min_scalar_type(window.cells - 1))
    rank = window.rank

    def block(images: slice) -> int:
        view = layout.windows_of(layout.padded(x[images], window, -math.inf), window)
        view = view.transpose(*range(rank + 1, 2 * rank + 1), *range(rank + 1), -1)
        cells = empty(view.shape, x.dtype)  # (*kernel, n, *O, C): now each pass is one long run
        layout.copy_runs(cells, view)
        cells = cells.reshape(window.cells, -1)
        best, winner = y[images].reshape(-1), winners[images].reshape(-1)
        np.maximum.reduce(cells, out=best)
        # The winner's number is how many cells lose before the first one wins.
        loses = np.not_equal(cells[:-1], best).view(np.uint8)
        winner.fill(0)
        for lost in loses[::-1]:
            winner += 1
            winner *= lost
        return not best.min() > -math.inf

    return None if in_blocks(block, len(x), (window.cells + 2) * y[0].nbytes) else (y, winners)


def max_pool_grad(grad: Array, winners: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    bits = grad.view(f"i{grad.itemsize}")  # as integers, times zero is zero even for NaN

    def share(images: slice, cell: int) -> Array:
        out = empty(bits[images].shape, bits.dtype)
        np.multiply(bits[images], winners[images] == cell, out=out)
        return out.view(grad.dtype)

    return _place(share, grad, window)


def spread(y: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    return _place(lambda images, _: y[images], y, window)


def _place(values: Callable[[slice, int], Array], y: Array, window: Window) -> Array:
    """Add `values(images, cell)`, which is shaped like `y[images]`, onto that cell's positions."""
    x = empty((len(y), *window.input_size, y.shape[-1]), y.dtype)
    overlap = layout.have_overlaps(window)

    def block(images: slice) -> None:
        target = x[images]
        if not layout.tiles_input(window):
            target.fill(0)
        for cell, (windows, positions) in enumerate(window.overlaps):
            covered, source = target[:, *positions], values(images, cell)[:, *windows]
            if overlap:
                covered += source
            else:
                layout.copy_runs(covered, source)

    in_blocks(block, len(x), x[0].nbytes + 2 * y[0].nbytes)
    return x


def sum_pool(x: Array, window: Window) -> Array:
    """`(N, *I, C)` to `(N, *O, C)`."""
    y = empty((len(x), *window.output_size, x.shape[-1]), x.dtype)

    def block(images: slice) -> None:
        total = y[images]
        total.fill(0)
        for windows, positions in window.overlaps:
            covered = total[:, *windows]
            covered += x[images, *positions]

    in_blocks(block, len(x), x[0].nbytes + y[0].nbytes)
    return y

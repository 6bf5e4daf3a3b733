"""Pooling of dense `(N, *size, C)`, one block of images at a time.

A block's elements are first copied apart, as `(K, n * L * C)`, so that every pass is one long run.
"""

import math
from collections.abc import Callable

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout
from minidl.backend.cpu.blocks import in_blocks
from minidl.backend.cpu.memory import empty
from minidl.window import Window


def max_pool(x: Array, window: Window) -> tuple[Array, Array] | None:
    """The maxima and their elements; None if one is NaN or -inf, which need the textbook's care."""
    y = empty((len(x), *window.output_size, x.shape[-1]), x.dtype)
    argmax = empty(y.shape, np.min_scalar_type(window.cells - 1))
    countdown = np.arange(window.cells, dtype=argmax.dtype)[::-1, None]

    def block(images: slice) -> int:
        elements, best = _gather(x[images], window, -math.inf), y[images].reshape(-1)
        np.maximum.reduce(elements, out=best)
        # Of the elements that hold the maximum, the first has the highest number in a countdown.
        ranks = np.equal(elements, best).view(np.uint8) * countdown
        np.subtract(countdown[0, 0], ranks.max(axis=0), out=argmax[images].reshape(-1))
        return not best.min() > -math.inf

    return None if in_blocks(block, len(x), (window.cells + 2) * y[0].nbytes) else (y, argmax)


def sum_pool(x: Array, window: Window) -> Array:
    """`(N, *I, C)` to `(N, *O, C)`."""
    y = empty((len(x), *window.output_size, x.shape[-1]), x.dtype)

    def block(images: slice) -> None:
        np.add.reduce(_gather(x[images], window, 0), out=y[images].reshape(-1))

    in_blocks(block, len(x), (window.cells + 1) * y[0].nbytes)
    return y


def max_pool_grad(grad: Array, argmax: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    bits = grad.view(f"i{grad.itemsize}")  # as integers, times zero is zero even for NaN
    numbers = np.arange(window.cells, dtype=argmax.dtype).reshape(-1, *[1] * grad.ndim)

    def contributions(images: slice) -> Array:
        elements = empty((window.cells, *bits[images].shape), bits.dtype)
        return np.multiply(bits[images], argmax[images] == numbers, out=elements).view(grad.dtype)

    return _scatter(contributions, grad, window)


def spread(y: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    elements = np.broadcast_to(y, (window.cells, *y.shape))
    return _scatter(lambda images: elements[:, images], y, window)


def _by_element(images: Array, window: Window) -> Array:
    """A view of padded images as `(*kernel, n, *O, C)`."""
    rank = window.rank
    order = *range(rank + 1, 2 * rank + 1), *range(rank + 1), -1
    return layout.windows_of(images, window).transpose(order)


def _gather(images: Array, window: Window, pad_value: float) -> Array:
    view = _by_element(layout.padded(images, window, pad_value), window)
    return layout.gathered(view).reshape(window.cells, -1)


def _scatter(elements_of: Callable[[slice], Array], y: Array, window: Window) -> Array:
    """Add `elements_of(images)`, which is `(K, n, *O, C)`, onto the elements' positions."""
    x = empty((len(y), *window.input_size, y.shape[-1]), y.dtype)

    def block(images: slice) -> None:
        target, elements = x[images], elements_of(images)
        if window.is_padded or layout.have_overlaps(window):
            layout.fold(target, elements, window)
            return
        if not layout.tiles_input(window):
            target.fill(0)
        view = _by_element(target, window)
        layout.copy_runs(view, elements.reshape(view.shape))

    in_blocks(block, len(x), (window.cells + 2) * y[0].nbytes)
    return x

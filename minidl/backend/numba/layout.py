"""Channels-last memory behind channels-first views.

The ops see `(N, C, *size)`. The kernels keep the memory as `(N, *size, C)`: a pixel's channels fill
a vector, and each image is one piece, which a thread can take through layer after layer in cache.
"""

from minidl.backend.base import Array
from minidl.shapes import Shape
from minidl.window import Window

MAX_AXES = 64  # NumPy's limit
_TO_LAST = [(0, *range(2, ndim), 1) for ndim in range(MAX_AXES + 1)]
_TO_FIRST = [(0, ndim - 1, *range(1, ndim - 1)) for ndim in range(MAX_AXES + 1)]


def channels_last(x: Array) -> Array:
    """A view of `(N, C, ...)` as `(N, ..., C)`."""
    return x.transpose(_TO_LAST[x.ndim])


def channels_first(x: Array) -> Array:
    """A view of `(N, ..., C)` as `(N, C, ...)`."""
    return x.transpose(_TO_FIRST[x.ndim])


def is_channels_last(x: Array) -> bool:
    """Whether `x` is a channels-first view of dense channels-last memory."""
    return x.ndim > 2 and bool(channels_last(x).flags.c_contiguous)


def padded_size(window: Window) -> Shape:
    """The spatial size that holds every pixel of every window."""
    return tuple(n + sum(pair) for n, pair in zip(window.input_size, window.margins, strict=True))

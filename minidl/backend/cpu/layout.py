"""Channels-last memory behind channels-first views.

The ops see `(N, C, *size)`. We keep the memory as `(N, *size, C)`, where a window's elements are a
few long runs, and the result of im2col's matrix product needs no transpose.
"""

import dataclasses
import functools
import operator

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu.blocks import in_chunks
from minidl.backend.cpu.memory import SMALLEST_BYTES, empty
from minidl.shapes import Shape
from minidl.window import Window, span

MAX_AXES = 64  # NumPy's limit
_TO_LAST = [(0, *range(2, ndim), 1) for ndim in range(MAX_AXES + 1)]
_TO_FIRST = [(0, ndim - 1, *range(1, ndim - 1)) for ndim in range(MAX_AXES + 1)]


def channels_last(x: Array) -> Array:
    """A view of `(N, C, ...)` as `(N, ..., C)`."""
    return x.transpose(_TO_LAST[x.ndim])


def channels_first(x: Array) -> Array:
    """A view of `(N, ..., C)` as `(N, C, ...)`."""
    return x.transpose(_TO_FIRST[x.ndim])


def copy(x: Array) -> Array:
    """A copy of `x` in row-major order."""
    if x.nbytes < SMALLEST_BYTES:
        return x.copy()
    out = empty(x.shape, x.dtype)
    in_chunks(lambda part: np.copyto(out[part], x[part]), len(x), 2 * out[0].nbytes)
    return out


is_dense = operator.attrgetter("flags.c_contiguous")


def dense(x: Array) -> Array:
    """`x` in row-major order; no copy if it already is."""
    return x if x.flags.c_contiguous else copy(x)


def pixels(x: Array) -> Array:
    """`(N, C, ...)` as a dense `(N, ..., C)`."""
    view = x.transpose(_TO_LAST[x.ndim])
    return view if view.flags.c_contiguous else copy(view)


def is_channels_last(x: Array) -> bool:
    """Whether `x` is a channels-first view of dense channels-last memory."""
    return x.ndim > 2 and bool(channels_last(x).flags.c_contiguous)


@functools.lru_cache(maxsize=256)
def have_overlaps(window: Window) -> bool:
    """Whether two windows may share an element."""
    return any(axis.stride < span(axis.kernel, axis.dilation) for axis in window.axes)


@functools.lru_cache(maxsize=256)
def tiles_input(window: Window) -> bool:
    """Whether every input pixel lies in exactly one window."""
    return all(
        axis.stride == axis.kernel
        and axis.dilation == 1
        and axis.windows * axis.kernel >= axis.before + axis.size
        for axis in window.axes
    )


@functools.lru_cache(maxsize=256)
def padded_size(window: Window) -> Shape:
    """The spatial size that holds every element of every window."""
    return tuple(n + sum(pair) for n, pair in zip(window.input_size, window.margins, strict=True))


@functools.lru_cache(maxsize=256)
def without_last_axis(window: Window) -> Window:
    """The same windows along the other spatial axes."""
    return Window(*(field[:-1] for field in dataclasses.astuple(window)))


def unpadded(images: Array, window: Window) -> Array:
    """A view of the real pixels of padded `(N, *size, C)`."""
    return images[_real_pixels(window)]


@functools.lru_cache(maxsize=256)
def _real_pixels(window: Window) -> tuple[slice, ...]:
    return slice(None), *(slice(axis.before, axis.before + axis.size) for axis in window.axes)


def padded(images: Array, window: Window, value: float = 0) -> Array:
    """Dense `(N, *size, C)` with the window's margins around it; no copy if there are none."""
    if not window.is_padded:
        return images
    out = empty((len(images), *padded_size(window), images.shape[-1]), images.dtype)
    out.fill(value)
    unpadded(out, window)[...] = images
    return out


def windows_of(images: Array, window: Window) -> Array:
    """A view of dense, padded `(N, *size, C)` as `(N, *output_size, *kernel_size, C)`."""
    batch_step, *steps, channel_step = _dense_strides(images)
    return np.ndarray(  # unlike as_strided, this refuses a view that reaches outside the memory
        (len(images), *window.output_size, *window.kernel_size, images.shape[-1]),
        images.dtype,
        images,
        strides=(
            batch_step,
            *(step * axis.stride for step, axis in zip(steps, window.axes, strict=True)),
            *(step * axis.dilation for step, axis in zip(steps, window.axes, strict=True)),
            channel_step,
        ),
    )


def _dense_strides(x: Array) -> list[int]:
    """The strides of a dense array. NumPy's own are arbitrary on an axis of length one."""
    strides = [x.itemsize]
    for size in x.shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return strides


def copy_runs(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one shape whose last axis is short.

    NumPy pays for each start of its innermost loop. Seen as one opaque item, a run costs less.
    """
    if target.strides[-1] == source.strides[-1] == target.itemsize:
        run = np.dtype((np.void, target.shape[-1] * target.itemsize))
        target, source = target.view(run), source.view(run)
    np.copyto(target, source)


def lines(images: Array) -> Array:
    """`(..., W, C)` as `(..., W*C)`."""
    return images.reshape(*images.shape[:-2], -1)


def gathered(view: Array) -> Array:
    """Like `dense`, for a block's strided view: on this thread, and run by run."""
    if view.flags.c_contiguous:
        return view
    out = empty(view.shape, view.dtype)
    copy_runs(out, view)
    return out


def fold(images: Array, elements: Array, window: Window) -> None:
    """col2im: fill `(n, *I, C)` with the sums of `elements`, which is `(K, n, *O, C)`."""
    images.fill(0)
    with np.errstate():  # which also puts the buffer's size back
        # NumPy copies runs that are shorter than its buffer. Long ones are best left alone.
        run = images.shape[-1] * (elements.shape[-2] if window.stride[-1] == 1 else 1)
        np.setbufsize(256 if run >= 128 else 1024)
        for values, (windows, positions) in zip(elements, window.overlaps, strict=True):
            covered = images[:, *positions]
            covered += values[:, *windows]


def for_each_pixel(values: Array, images: Array) -> Array:
    """`(C,)` repeated to the length of one flat image: a long row, along which NumPy is fast."""
    return values[None].repeat(images[0].size // len(values), axis=0).reshape(-1)

"""Batch-last memory behind channels-first views.

The ops see `(N, C, H, W)`. We keep the memory as `(H, C, W, N)`. NumPy is fast only along long
runs. Here one channel's row of every image is one run, however few the channels or large the
stride. Further spatial axes follow W. A signal `(N, C, L)` is an image with one row.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.core import Array, Window, span


def _turned(x: Array) -> Array:
    x = x[:, :, None] if x.ndim == 3 else x
    return x.transpose(2, 1, *range(3, x.ndim), 0)


def batch_last(x: Array) -> Array:
    """`(N, C, H, ...)` as a dense `(H, C, ..., N)`."""
    return dense(_turned(x))


def is_batch_last(x: Array) -> bool:
    """Whether `x` is a view of such memory."""
    return x.ndim > 2 and bool(_turned(x).flags.c_contiguous)


def batch_first(rows: Array, ndim: int) -> Array:
    """A view of `(H, C, ..., N)` as the `(N, C, ...)` with `ndim` axes that the ops expect."""
    x = rows.transpose(-1, 1, 0, *range(2, rows.ndim - 1))
    return x[:, :, 0] if ndim == 3 else x


@functools.lru_cache(maxsize=256)
def with_rows(window: Window) -> Window:
    """`window`, with an axis of one row in front if it is a signal's."""
    if window.rank > 1:
        return window
    one_row = (1,), (1,), (1,), ((0, 0),), (1,), (1,)
    return Window(*map(operator.add, one_row, dataclasses.astuple(window)))


@functools.lru_cache(maxsize=256)
def within_rows(window: Window) -> Window:
    """The same windows along the axes after the first."""
    return Window(*(field[1:] for field in dataclasses.astuple(window)))


def copy(x: Array) -> Array:
    """A copy of `x` in row-major order."""
    out = empty(x.shape, x.dtype)
    np.copyto(*as_runs(out, x))
    return out


def dense(x: Array) -> Array:
    """`x` in row-major order; no copy if it already is."""
    return x if x.flags.c_contiguous else copy(x)


def memory_order(x: Array) -> list[int]:
    """The axes of `x`, from the slowest in memory to the fastest."""
    return sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True)


def flat_map(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function` of the arrays, flat and in the last one's memory order, which the result keeps."""
    order = memory_order(arrays[-1])
    turned = [dense(x.transpose(order)) for x in arrays]
    result = function(*map(np.ndarray.ravel, turned)).reshape(turned[0].shape)
    return result.transpose(sorted(range(len(order)), key=order.__getitem__))


def as_runs(a: Array, b: Array) -> tuple[Array, Array]:
    """Two arrays of one shape whose runs may be short, ready for a copy from one to the other.

    NumPy pays for each start of its innermost loop, so a whole run becomes one opaque item.
    """
    if a.ndim > 1 and a.size and a.strides[-1] == b.strides[-1] == a.itemsize:
        run = a.shape[-1] * a.itemsize
        if not a.strides[-2] == b.strides[-2] == run:  # or NumPy joins the runs itself
            return a.view(f"V{run}"), b.view(f"V{run}")
    return a, b


def padded(x: Array, window: Window, rows: slice, value: float = 0) -> Array:
    """All that some `rows` of windows cover of `x`, dense and with its padding."""
    axis, margins = window.axes[0], window.margins[1:]
    top = rows.start * axis.stride - axis.before
    height = (rows.stop - rows.start - 1) * axis.stride + span(axis.kernel, axis.dilation)
    real = x[max(top, 0) : max(top + height, 0)]
    if not window.is_padded:
        return dense(real)
    sides = list(zip(x.shape[2:], margins, strict=False))
    out = empty((height, x.shape[1], *[n + sum(pair) for n, pair in sides], x.shape[-1]), x.dtype)
    out.fill(value)
    inside = [slice(before, before + n) for n, (before, _) in sides]
    out[max(-top, 0) :][: len(real), :, *inside] = real
    return out


def slide(x: Array, window: Window, first_axis: int = 0) -> Array:
    """A view of a dense, padded `(H, C, W, N)` as `(kH, kW, H', C, W', N)`: each window's pixels.

    With a `first_axis` of 1 the kernel slides only along W, and `kH` is left out.
    """
    shape, steps = list(x.shape), [x.itemsize]
    for size in x.shape[:0:-1]:  # NumPy's own strides are arbitrary on an axis of length one
        steps.insert(0, steps[0] * size)
    kernel, kernel_steps = [], []
    for number, axis in enumerate(window.axes[first_axis:], start=first_axis):
        place = number + 1 if number else 0
        kernel.append(axis.kernel)
        kernel_steps.append(steps[place] * axis.dilation)
        fitting = (shape[place] - span(axis.kernel, axis.dilation)) // axis.stride + 1
        shape[place], steps[place] = axis.windows if number else fitting, steps[place] * axis.stride
    # Unlike as_strided, this refuses a view that reaches outside the memory.
    return np.ndarray((*kernel, *shape), x.dtype, x, strides=(*kernel_steps, *steps))


@contextlib.contextmanager
def unbuffered() -> Iterator[None]:
    """NumPy copies runs that are shorter than its buffer. Ours are long enough to be left alone."""
    with np.errstate():  # which also puts the buffer's size back
        np.setbufsize(256)
        yield

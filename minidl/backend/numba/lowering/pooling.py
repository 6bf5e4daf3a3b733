"""Instructions that combine elements: pooling, upsampling, sums, maxima and the softmax."""

import math
from typing import Any

import numpy as np

from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, Each, image_size
from minidl.backend.numba.kernels import channels, pixels
from minidl.backend.numba.lowering.elementwise import Value, computed, usual_order
from minidl.backend.numba.lowering.weights import accumulator
from minidl.backend.numba.views import View
from minidl.backend.program import Variable
from minidl.core import Array, Shape, Window


def max_pool(
    code: Assembler, y: View, argmax: View, x: View, window: Window, relu: bool = False
) -> None:
    table = tables.pixels_of_windows(window)
    first_real = (table >= 0).argmax(axis=1)[:, None]  # it stands in for padding
    offsets = np.where(table >= 0, np.arange(window.cells), first_real)
    table = np.take_along_axis(table, offsets, axis=1)
    operands = *reading(x, table), offsets.astype(np.float32), relu, y, argmax
    code.emit(pixels.max_pool, *operands, writes=[y, argmax])


def max_pool_grad(code: Assembler, x: View, grad: View, argmax: View, window: Window) -> None:
    table, offsets = tables.windows_of_pixels(window)
    operands = *reading(grad, table), offsets.astype(np.float32), argmax, x
    code.emit(pixels.max_pool_grad, *operands, writes=[x])
    if x.size >= 3 * grad.size:
        code.sparse.add(x)


def sum_pool(code: Assembler, y: Variable, x: Variable, window: Window) -> None:
    code.emit(pixels.sum_pixels, *reading(x, tables.pixels_of_windows(window)), y, writes=[y])


def spread(code: Assembler, x: Variable, y: Variable, window: Window) -> None:
    code.emit(pixels.sum_pixels, *reading(y, tables.windows_of_pixels(window)[0]), x, writes=[x])


def reading(x: Variable, table: Array) -> tuple[Any, ...]:
    """The operands with which every kernel in `kernels/pixels.py` starts."""
    return Each(1), x.shape[1], x, image_size(x), table * x.shape[1], *table.shape


# Along any axes. Each returns its result.


def sum(code: Assembler, x: Value, axes: Shape) -> View:
    order = usual_order(x)
    kept, summed = ([axis for axis in order if (axis in axes) == side] for side in (False, True))
    if 0 in axes:
        total = code.new(tuple(x.shape[axis] for axis in sorted(kept)))
        found = channel_sums(code, total.size, computed(code, x, (*summed, *sorted(kept))), None)
        code.emit(channels.finish_sums, *found, None, None, None, total, writes=[total], items=1)
        return total
    if _fastest(x, order) not in axes:
        y, images, table = _as_pool(code, x, order, axes)
        code.emit(pixels.sum_pixels, *reading(images, table), y, writes=[y])
        return y
    y, length = _result(code, x, kept), math.prod(x.shape[axis] for axis in axes)
    rows = computed(code, x, (*kept, *summed))
    code.emit(channels.row_sums, Each(y.size // code.batch), length, rows, y, writes=[y])
    return y


def channel_sums(code: Assembler, count: int, a: Variable, b: Variable | None) -> tuple[Any, ...]:
    """Sum `count` channels of `a` and `a * b` in each chunk. Returns the operands for finishing."""
    totals = accumulator(code, 4 * count)  # (2, C) in float64
    operands = Each(a.size // count // code.batch), count, a, b, totals
    code.emit(channels.channel_sums, *operands, writes=[totals])
    return count, totals, code.chunks, totals.size // 2


def max(code: Assembler, x: Value, axes: Shape) -> View:
    order = usual_order(x)
    if _fastest(x, order) in axes:  # the lanes need an axis that is kept
        order = 0, *axes, *[axis for axis in order[1:] if axis not in axes]
    y, images, table = _as_pool(code, x, order, axes)
    offsets, argmax = np.zeros(table.size, np.float32), code.new(y.shape, y.order)  # unused
    code.emit(pixels.max_pool, *reading(images, table), offsets, 0, y, argmax, writes=[y, argmax])
    return y


def softmax(code: Assembler, x: Value, axis: int) -> View:
    axis %= len(x.shape)
    order = *[other for other in usual_order(x) if other != axis], axis
    y, numbers = code.new(x.shape, order), np.array(channels.EXP_NUMBERS)
    rows = Each(y.size // x.shape[axis] // code.batch), x.shape[axis]
    code.emit(channels.softmax, *rows, numbers, computed(code, x, order), y, writes=[y])
    return y


def _fastest(x: Value, order: Shape) -> int:
    """The axis that is the last in memory, but for those of length one."""
    return next((axis for axis in reversed(order) if x.shape[axis] > 1), 0)


def _result(code: Assembler, x: Value, kept: list[int]) -> View:
    """A new array for the `kept` axes of `x`, in that order in memory."""
    axes = sorted(kept)
    return code.new(tuple(x.shape[axis] for axis in axes), list(map(axes.index, kept)))


def _as_pool(code: Assembler, x: Value, order: Shape, axes: Shape) -> tuple[View, View, Array]:
    """The result, `x` as images whose channels are the last kept axes, and a table for pooling."""
    last = [0, *[i for i, axis in enumerate(order) if axis in axes and x.shape[axis] > 1]][-1] + 1
    outer, inner = ([a for a in part if a not in axes] for part in (order[:last], order[last:]))
    order = *outer, *[axis for axis in order if axis in axes], *inner
    x = computed(code, x, order)
    width, taps = (math.prod(x.shape[axis] for axis in part) for part in (inner, axes))
    count = x.size // code.batch // width
    images = x.showing(x.array.transpose(order).reshape(code.batch, width, count))
    return _result(code, x, outer + inner), images, np.arange(count).reshape(-1, taps)

"""Instructions for sums, maxima and the softmax along any axes."""

import math
from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, Each
from minidl.backend.numba.kernels import channels, pixels
from minidl.backend.numba.kernels import softmax as softmaxes
from minidl.backend.numba.lowering.elementwise import (
    FORMULAS,
    Expression,
    Value,
    computed,
    usual_order,
)
from minidl.backend.numba.lowering.normalization import channel_sums
from minidl.backend.numba.lowering.pooling import reading, sum_pixels
from minidl.backend.numba.views import View
from minidl.core import Shape


def sum(code: Assembler, x: Value, axes: Shape) -> View:
    order = usual_order(x)
    kept, summed = ([axis for axis in order if (axis in axes) == side] for side in (False, True))
    if 0 in axes:
        total = code.weight(tuple(x.shape[axis] for axis in sorted(kept)))
        a, b = _factors(code, x, (*summed, *sorted(kept)))
        results = (None, total) if b is None else (total, None)
        operands = *channel_sums(code, total.size, a, b), None, None, *results
        code.emit(channels.finish_sums, *operands, writes=[total], items=1)
        return total
    if _fastest(x, order) not in axes:
        y, images, table = _as_pool(code, x, order, axes)
        sum_pixels(code, y, images, table)
        return y
    y, length = _result(code, x, kept), math.prod(x.shape[axis] for axis in axes)
    factors = _factors(code, x, (*kept, *summed))
    code.emit(channels.row_sums, Each(y.size // code.batch), length, *factors, y, writes=[y])
    return y


def max(code: Assembler, x: Value, axes: Shape) -> View:
    order = usual_order(x)
    if _fastest(x, order) in axes:  # the lanes need an axis that is kept
        order = 0, *axes, *[axis for axis in order[1:] if axis not in axes]
    y, images, table = _as_pool(code, x, order, axes)
    unused = np.zeros(table.size, np.float32), None, False, y, code.new(y.shape, y.order)
    code.emit(pixels.max_pools(0), *reading(images, table), *unused, writes=[y, unused[-1]])
    return y


def softmax(code: Assembler, x: Value, axis: int) -> View:
    axis %= len(x.shape)
    order = *[other for other in usual_order(x) if other != axis], axis
    y, numbers = code.new(x.shape, order), np.array(softmaxes.EXP_NUMBERS)
    rows = Each(y.size // x.shape[axis] // code.batch), x.shape[axis]
    code.emit(softmaxes.softmax, *rows, numbers, computed(code, x, order), y, writes=[y])
    return y


def _fastest(x: Value, order: Shape) -> int:
    """The axis that is the last in memory, but for those of length one."""
    return next((axis for axis in reversed(order) if x.shape[axis] > 1), 0)


def _factors(code: Assembler, x: Value, order: Shape) -> list[Any]:
    """`x` and None, or the two factors of a product, which the sums can multiply as they go."""
    if isinstance(x, Expression) and x.formula is FORMULAS["multiply"]:
        are_ready = [
            isinstance(y, View) and y.per_image and y.is_dense(order)
            for y in x.operands
            if y.shape == x.shape
        ]
        if are_ready == [True, True]:
            return list(x.operands)
    return [computed(code, x, order), None]


def _result(code: Assembler, x: Value, kept: list[int]) -> View:
    """A new array for the `kept` axes of `x`, in that order in memory."""
    axes = sorted(kept)
    return code.new(tuple(x.shape[axis] for axis in axes), list(map(axes.index, kept)))


def _as_pool(code: Assembler, x: Value, order: Shape, axes: Shape) -> tuple[Any, ...]:
    """The result, `x` as images whose channels are the last kept axes, and a table for pooling."""
    last = [0, *[i for i, axis in enumerate(order) if axis in axes and x.shape[axis] > 1]][-1] + 1
    outer, inner = ([a for a in part if a not in axes] for part in (order[:last], order[last:]))
    x = computed(code, x, (*outer, *[axis for axis in order if axis in axes], *inner))
    width, taps = (math.prod(x.shape[axis] for axis in part) for part in (inner, axes))
    count = x.size // code.batch // width
    images = View((code.batch, width, count), True, base=x.base, offset=x.offset)
    return _result(code, x, outer + inner), images, np.arange(count).reshape(-1, taps)

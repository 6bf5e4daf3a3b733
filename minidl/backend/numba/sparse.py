"""A convolution's two gradients, when most of the incoming gradient is zero.

Behind a 2x2 max pool, at least three quarters of it are. We list the other values, and multiply
only those. That is exact as long as the other operand is finite, since zero times NaN is NaN.
"""

import numpy as np

from minidl.backend.base import Array
from minidl.backend.numba.jit import kernel
from minidl.backend.numba.lanes import (
    WIDTH,
    double,
    load,
    lowest_bit,
    multiply_add,
    nonzero_bits,
    octuple,
    quadruple,
    repeat,
    store,
)

DENSEST = 0.3  # beyond this fraction of values that are not zero, the dense product is faster
PIECE = 200  # windows at a time, so that their elements stay in the first-level cache


def is_profitable(grad: Array, run_length: int, groups: int) -> bool:
    """Whether to skip zeros, judged by one image. Each value has to serve a few whole vectors."""
    is_long = groups == 1 and run_length >= 6 * WIDTH
    return is_long and bool(np.count_nonzero(grad[0] != 0) <= DENSEST * grad[0].size)


@kernel
def scatter(
    grad: Array, matrix: Array, x: Array, filters: int, images: int, starts: Array, runs: Array
) -> None:
    """The input's gradient: each window gets the weights `(F, K * C)` of its listed filters."""
    column, windows = len(matrix) // filters, len(starts) // images
    lists, rows, width = (
        _new_lists(PIECE, filters),
        np.arange(filters) * column,
        column // len(runs),
    )
    for n in range(len(x)):
        x[n] = 0
        for first in range(0, windows, PIECE):
            piece = starts[first : min(first + PIECE, windows)]
            _fill_lists(*lists, grad[n, first * filters :], piece, rows, True)
            for run in range(len(runs)):
                _add_lists(*lists, matrix[run * width :], width, x[n, runs[run] :], piece)


@kernel
def correlate(
    x: Array, grad: Array, total: Array, filters: int, images: int, starts: Array, runs: Array
) -> None:
    """The weight's gradient `(F, K * C)`: each filter gets the elements of its listed windows."""
    column, windows = len(total) // filters, len(starts) // images
    lists, rows, width = (
        _new_lists(filters, PIECE),
        np.arange(filters) * column,
        column // len(runs),
    )
    for n in range(len(x)):
        for first in range(0, windows, PIECE):
            piece = starts[first : min(first + PIECE, windows)]
            _fill_lists(*lists, grad[n, first * filters :], piece, rows, False)
            for run in range(len(runs)):
                _add_lists(*lists, x[n, runs[run] :], width, total[run * width :], rows)


@kernel
def _new_lists(count: int, capacity: int) -> tuple[Array, Array, Array]:
    """List `i` is `values[i, : lengths[i]]`, each value with a place in another array."""
    shape = count, capacity  # unsigned indices spare Numba the test for an index from the end
    return np.empty(shape, np.float32), np.empty(shape, np.intp), np.empty(count, np.uintp)


@kernel
def _fill_lists(
    values: Array,
    places: Array,
    lengths: Array,
    grad: Array,
    starts: Array,
    rows: Array,
    by_window: bool,
) -> None:
    """List what is not zero: for each window with its filters' rows, or the other way round."""
    lengths[:], zero, filters = 0, quadruple(0), len(rows)
    for window in range(len(starts)):
        grads = grad[window * filters :]
        for first in range(0, filters, 4 * WIDTH):
            bits = nonzero_bits(load(zero, grads, first, filters - first))
            while bits:
                f = np.uintp(first) + lowest_bit(bits)
                bits &= bits - np.uint64(1)
                i, place = (np.uintp(window), rows[f]) if by_window else (f, starts[window])
                values[i, lengths[i]], places[i, lengths[i]] = grads[f], place
                lengths[i] += np.uintp(1)


@kernel
def _add_lists(
    values: Array, places: Array, lengths: Array, b: Array, width: int, out: Array, out_rows: Array
) -> None:
    """For each list `i`, `out[out_rows[i] + j] += sum(value * b[place + j])`, for j < `width`."""
    j = 0
    while j < width:
        rest = values, places, lengths, b[j:], width - j, out[j:], out_rows
        if width - j >= 8 * WIDTH:
            j += _add_columns(octuple(0), 8 * WIDTH, *rest)
        elif width - j > 2 * WIDTH:
            j += _add_columns(quadruple(0), 4 * WIDTH, *rest)
        else:
            j += _add_columns(double(0), 2 * WIDTH, *rest)


@kernel
def _add_columns(
    zero: Array,
    lanes: int,
    values: Array,
    places: Array,
    lengths: Array,
    b: Array,
    width: int,
    out: Array,
    out_rows: Array,
) -> int:
    """The first `lanes` columns of `_add_lists`."""
    for i in range(len(out_rows)):
        total = zero
        for j in range(lengths[i]):
            value = repeat(zero, values, i * values.shape[1] + np.intp(j))
            total = multiply_add(value, load(zero, b, places[i, j], width), total)
        store(total + load(zero, out, out_rows[i], width), out, out_rows[i], width)
    return lanes

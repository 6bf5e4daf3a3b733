"""Matrix products that find their operands through tables: implicit GEMM.

Entry `(i, k)` of im2col's matrix is `x[start of window i + offset k]`. Given those two tables, the
product can read the image itself. With other tables, the same kernel gives both gradients.
"""

import numpy as np

from minidl.backend.numba import lanes as simd
from minidl.backend.numba.intrinsics import at, is_given, on_stack, prefetch
from minidl.backend.numba.jit import Floats, Ints, Kernel
from minidl.backend.numba.lanes import WIDTH, at_least, load, load_all, store, store_all, zeros

ADD, SET, SET_RELU = range(3)  # what becomes of the old values of `out`
PANEL = 6144  # floats of the right matrix at a time: 24 KB, for the first-level cache
NEAR = 1 << 16  # floats. A larger right matrix may not be in cache, so we fetch a panel ahead
DOT_ROWS, DOT_LENGTH = 64, 1024  # a block of the left matrix, for the second-level cache

Left = tuple[Floats, Ints, int, Ints, int]  # with the starts and the number of rows, and columns
Right = tuple[Floats, Ints, int]  # with where its rows start, and the columns of the result
Result = tuple[Floats, Ints, Floats, int]  # with where its rows start, a bias or None, and a mode


def outer_products(height: int, lanes: int) -> Kernel:
    """The product with `height` rows of the result, each `lanes` wide, in registers."""

    def product(a_side: Left, b_side: Right, out_side: Result, stacked: tuple[int, Ints]) -> None:
        """out[out_rows[i] + j] = bias[j] + sum(a[a_rows[i] + a_columns[k]] * b[b_rows[k] + j])

        It does so for a `stack` of products, and `starts` says where each has its three matrices.
        """
        (a, a_rows, rows, a_columns, depth), (b, b_rows, width) = a_side, b_side
        (out, out_rows, bias, mode), (stack, starts) = out_side, stacked
        zero, panel = zeros(lanes), on_stack(b, PANEL)
        pieces, strips = -(-depth // (PANEL // lanes)), -(-width // lanes)
        share = -(-depth // pieces // -(-rows // height))
        is_far = stack * depth * width > NEAR
        for number in range(stack * strips * pieces):
            strip, piece = divmod(number, pieces)
            first, j = at(starts, strip // strips * 3), strip % strips * lanes
            lefts, rights, results = at(a, first[0]), at(b, first[1] + j), at(out, first[2])
            count, start, stop = width - j, depth * piece // pieces, depth * (piece + 1) // pieces
            for k in range(start, stop):  # a dense copy, which every tile will read
                store_all(load(zero, rights, b_rows[k], count), panel, (k - start) * lanes)
            adds = mode == ADD or piece > 0
            initial = load(zero, bias, j, count) if is_given(bias) and not adds else zero
            floor = simd.floor_of(zero, mode == SET_RELU and piece == pieces - 1)

            strip = min((number + 1) // pieces, stack * strips - 1)  # that of the next panel
            coming = at(b, starts[strip // strips * 3 + 1] + strip % strips * lanes)
            ahead = stop % depth
            for i in range(0, rows, height):
                for k in range(ahead, min(ahead + share, depth) if is_far else 0):
                    for line in range(0, lanes, 16):
                        prefetch(coming, b_rows[k] + line)
                ahead += share
                for row in range(i, min(i + height, rows)):
                    for line in range(0, lanes, 16):
                        prefetch(results, out_rows[row] + j + line)
                left = simd.rows_of(lefts, a_rows, i, rows, height)
                tile = simd.tile_of(initial, height)
                for k in range(start, stop):
                    right = load_all(zero, panel, (k - start) * lanes)
                    tile = simd.add_outer_product(tile, left, a_columns[k], right)
                for row in range(height):
                    if i + row < rows:
                        position, sums = out_rows[i + row] + j, tile[row]
                        if adds:
                            sums = sums + load(zero, results, position, count)
                        store(at_least(sums, floor), results, position, count)

    return product


def inner_products(height: int, breadth: int) -> Kernel:
    """The product with the lanes along its sums, `height` rows by `breadth` filters at a time.

    It suits few filters, which would not fill a vector, and a dense layer's weights as they lie.
    """
    size = height * breadth

    def dots(a_side: Left, run_length: int, b_side: Right, out_side: Result) -> None:
        """`out[i, f] = bias[f] + sum(a[a_rows[i] + runs[r] + k] * weight[f, r, k])`."""
        (a, a_rows, rows, runs, run_count), (weight, weight_rows, filters) = a_side, b_side
        out, out_rows, bias, mode = out_side
        zero, pieces = zeros(WIDTH), -(-run_length // DOT_LENGTH)
        for block in range(-(-rows // DOT_ROWS) * pieces):
            top, start = block // pieces * DOT_ROWS, block % pieces * DOT_LENGTH
            stop = min(start + DOT_LENGTH, run_length)
            whole = stop - (stop - start) % WIDTH
            floor = np.float32(0 if mode == SET_RELU and stop == run_length else -np.inf)
            for f in range(0, filters, breadth):
                right = simd.rows_of(weight, weight_rows, f, filters, breadth)
                for i in range(top, min(top + DOT_ROWS, rows), height):
                    left, tile = simd.rows_of(a, a_rows, i, rows, height), simd.tile_of(zero, size)
                    for run in range(run_count):
                        here, there = runs[run], run * run_length
                        for k in range(start, whole, WIDTH):
                            tile = simd.add_products(tile, left, here + k, right, there + k, WIDTH)
                        if whole < stop:
                            here, there = here + whole, there + whole
                            tile = simd.add_products(tile, left, here, right, there, stop - whole)
                    for index in range(size):
                        row, column = i + index // breadth, f + index % breadth
                        if row < rows and column < filters:
                            value, position = simd.total(tile[index]), out_rows[row] + column
                            if start > 0:
                                value += out[position]
                            elif is_given(bias):
                                value += bias[column]
                            out[position] = floor if value < floor else value

    return dots

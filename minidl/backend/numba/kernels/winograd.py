"""Winograd's method. Lavin and Gray (2016), "Fast algorithms for convolutional neural networks".

Convolving is multiplying polynomials, which takes one product for each point at which we evaluate
them. So with 6 x 6 points, a tile of 4 x 4 outputs of a 3 x 3 kernel takes 36 products, not 144:

    outputs = A.T @ ((G @ kernel @ G.T) * (B.T @ inputs @ B)) @ A
"""

import functools
from typing import Any

import numpy as np

from minidl.backend.numba import lanes as simd
from minidl.backend.numba.intrinsics import INT, at, intrinsic, is_given, nothing, on_stack
from minidl.backend.numba.jit import End, Floats, Ints, Kernel
from minidl.backend.numba.lanes import WIDTH, at_least, load, load_all, store, store_all, zeros
from minidl.core import Array

# By their number. The last point is infinity. These round less than the usual 0, 1, -1, 2, -2.
POINTS = {4: [0, 1, -1], 5: [0, 0.75, -0.75, 2], 6: [0, 0.625, -0.625, 1.5, -1.5]}
MOST_FLOATS, STRIDE = 36 * WIDTH, 4 * WIDTH
# Channels, images, their step, each tile's pixels in an image or -1, an image's tiles, and phases
Tiled = tuple[int, Floats, int, Ints, int, int]
Planes = tuple[Floats, int, int]  # with the steps from plane to plane, and from row to row
Source = tuple[int, int, Floats, int]  # the images, their channels, the input, its step by image
Places = tuple[Ints, int, Ints, int]  # a table for the rows, the height, one for columns, the width
Weight = tuple[Floats, int, int, int, int]  # its side, its steps by channel and filter, the filters


def matrix(name: str, side: int, taps: int) -> Array:
    """A, B or G for `side` outputs of a kernel of `taps` offsets, with a row for each point."""
    points = np.array(POINTS[side + taps - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    if name == "B":  # the polynomials that are zero at all the other points
        return np.array([*[[0, *np.poly(rest)] for rest in others], np.poly(points)])[:, ::-1]
    powers = np.vander(points, side if name == "A" else taps, increasing=True)
    if name == "G":
        powers /= np.prod(points[:, None] - others, axis=1, keepdims=True)
    return np.vstack([powers, np.eye(powers.shape[1])[-1]])


@intrinsic(nothing)
def transform(builder: Any, cells: Any, name: str, outputs: Any, taps: Any, back: Any) -> None:
    """Replace a square of vectors by `M @ square @ M.T`. To go `back`, `M` is the transpose."""
    factors = matrix(name, outputs.constant, taps.constant)
    factors = factors.T if back.constant else factors
    number = cells.type.pointee
    cells = builder.bitcast(cells, simd.repeated(builder, number(0)).type.as_pointer())
    flags = ("contract",)

    def times_matrix(line: Any) -> list[Any]:
        terms = [
            [builder.fmul(simd.repeated(builder, number(k)), x, flags=flags) for k, x in pairs if k]
            for pairs in (zip(row, line, strict=True) for row in factors.round(12).tolist())
        ]
        add = functools.partial(builder.fadd, flags=flags)
        return [functools.reduce(add, row) for row in terms]

    side = factors.shape[1]
    old = [builder.load(builder.gep(cells, [INT(i)])) for i in range(side * side)]
    columns = [times_matrix(old[i::side]) for i in range(side)]
    for i, x in enumerate(x for row in zip(*columns, strict=True) for x in times_matrix(row)):
        builder.store(x, builder.gep(cells, [INT(i)]))


def transforms(name: str, side: int, taps: int, is_back: int) -> Kernel:
    """From the pixels of each tile to its points by the matrix `name`, or else back."""
    points, pixels = (n * n for n in matrix(name, side, taps).shape)

    def transform_tiles(first: int, count: int, tiled: Tiled, out: Planes, end: End) -> None:
        """For `count` tiles from the `first` on. Each point has a plane `(count * phases, C)`."""
        channels, images, image_step, table, tiles, phases = tiled
        (planes, plane_step, pitch), bias = out, end[0]
        zero, cells = zeros(WIDTH), on_stack(planes, MOST_FLOATS)
        floor = simd.floor_of(zero, end[1])
        for number in range(count * phases):
            n, tile = divmod(first * phases + number, tiles * phases)
            image, places = at(images, n * image_step), at(table, tile * pixels)
            row = at(planes, number * pitch)
            for c in range(0, channels, WIDTH):
                rest = channels - c
                if is_back:
                    for i in range(points):
                        store_all(load_all(zero, row, i * plane_step + c), cells, i * WIDTH)
                    transform(cells, name, side, taps, 1)
                    shift = load(zero, bias, c, rest) if is_given(bias) else zero
                    for i in range(pixels):
                        if places[i] >= 0:
                            y = load_all(zero, cells, i * WIDTH) + shift
                            store(at_least(y, floor), image, places[i] + c, rest)
                else:
                    for i in range(pixels):
                        x = load(zero, image, places[i] + c, rest) if places[i] >= 0 else zero
                        store_all(x, cells, i * WIDTH)
                    transform(cells, name, side, taps, 0)
                    for i in range(points):
                        store_all(load_all(zero, cells, i * WIDTH), row, i * plane_step + c)

    return transform_tiles


def repair(source: Source, places: Places, kernel: Weight, y: Floats, end: End) -> None:
    """The transforms spread a NaN or an infinity over its tile. Compute such outputs directly.

    The two tables say where each output's row and column read at each offset, or -1 for nowhere.
    """
    (images, channels, x, x_step), (rows, height, columns, width) = source, places
    (weight, size, by_channel, by_filter, filters), bias = kernel, end[0]
    count = images * height * width * filters
    zero = sums = zeros(STRIDE)
    for position in range(0, count, STRIDE):
        sums = simd.multiply_add(load(zero, y, position, count - position), zero, sums)
    for position in range(count if simd.nonzero_bits(sums) else 0):
        if np.isfinite(y[position]):
            continue
        pixel, f = divmod(position, filters)
        image, row, column = pixel // (height * width), pixel // width % height, pixel % width
        total = bias[f] if is_given(bias) else 0.0
        for k in range(size * size):
            i, j = rows[row * size + k // size], columns[column * size + k % size]
            if i < 0 or j < 0 or np.isnan(total):
                continue
            for c in range(channels):
                value = x[image * x_step + (i + j) * channels + c]
                total += value * weight[c * by_channel + f * by_filter + k]
        y[position] = 0 if end[1] and total < 0 else total

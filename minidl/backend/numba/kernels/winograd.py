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
from minidl.backend.numba.lanes import (
    WIDTH,
    at_least,
    filled,
    load,
    load_all,
    store,
    store_all,
    zeros,
)
from minidl.core import Array

# By a tile's side. The last point is infinity. These round less than the usual 0, 1, -1, 2, -2.
POINTS = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}
MOST_FLOATS = 36 * WIDTH
# Channels, images, their step, each tile's pixels in an image or -1, and the tiles of an image
Tiled = tuple[int, Floats, int, Ints, int]


def matrix(name: str) -> Array:
    """ "A", "B" or "G" with a tile's side, as in "G4", and with a row for each point."""
    side = int(name[1])
    points = np.array(POINTS[side], float)
    others = [np.delete(points, i) for i in range(len(points))]
    if name[0] == "B":  # the polynomials that are zero at all the other points
        return np.array([*[[0, *np.poly(rest)] for rest in others], np.poly(points)])[:, ::-1]
    powers = np.vander(points, side if name[0] == "A" else 3, increasing=True)
    if name[0] == "G":
        powers /= np.prod(points[:, None] - others, axis=1, keepdims=True)
    return np.vstack([powers, np.eye(powers.shape[1])[-1]])


@intrinsic(nothing)
def transform(builder: Any, cells: Any, name: str, is_back: Any) -> None:
    """Replace a square of vectors by `M @ square @ M.T`. To go back, `M` is the transpose."""
    factors = matrix(name).T if is_back.constant else matrix(name)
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


def transforms(name: str, is_back: int) -> Kernel:
    """From the pixels of each tile to its points by the matrix `name`, or else back."""
    points, pixels = (n * n for n in matrix(name).shape)

    def transform_tiles(
        first: int, count: int, tiled: Tiled, planes: Floats, plane_step: int, end: End
    ) -> None:
        """For `count` tiles from the `first` on. Each point has a plane `(count, C)`."""
        (channels, images, image_step, table, tiles), bias = tiled, end[0]
        zero, cells = zeros(WIDTH), on_stack(planes, MOST_FLOATS)
        floor = simd.floor_of(zero, end[1])
        for tile in range(count):
            image = at(images, (first + tile) // tiles * image_step)
            places, row = at(table, (first + tile) % tiles * pixels), at(planes, tile * channels)
            for c in range(0, channels, WIDTH):
                rest = channels - c
                if is_back:
                    for i in range(points):
                        store_all(load(zero, row, i * plane_step + c, rest), cells, i * WIDTH)
                    transform(cells, name, 1)
                    shift = load(zero, bias, c, rest) if is_given(bias) else zero
                    for i in range(pixels):
                        if places[i] >= 0:
                            y = load_all(zero, cells, i * WIDTH) + shift
                            store(at_least(y, floor), image, places[i] + c, rest)
                else:
                    for i in range(pixels):
                        x = load(zero, image, places[i] + c, rest) if places[i] >= 0 else zero
                        store_all(x, cells, i * WIDTH)
                    transform(cells, name, 0)
                    for i in range(points):
                        store(load_all(zero, cells, i * WIDTH), row, i * plane_step + c, rest)

    return transform_tiles


def repair(
    first: int, count: int, source: Tiled, target: Tiled, side: int, kernel: Floats, end: End
) -> None:
    """The transforms spread a NaN or an infinity over its tile. Compute such outputs directly."""
    channels, x, x_step, x_table, tiles = source
    (filters, y, y_step, y_table, _), bias = target, end[0]
    zero = zeros(WIDTH)
    for tile in range(first, first + count):
        image, out = at(x, tile // tiles * x_step), at(y, tile // tiles * y_step)
        inputs, outputs = at(x_table, tile % tiles * (side + 2) ** 2), tile % tiles * side * side
        for pixel in range(side * side):
            place = y_table[outputs + pixel]
            for f in range(0, filters if place >= 0 else 0, WIDTH):
                if not simd.nonzero_bits(load(zero, out, place + f, filters - f) * zero):
                    continue
                sums = load(zero, bias, f, filters - f) if is_given(bias) else zero
                for k in range(9):
                    start = inputs[(pixel // side + k // 3) * (side + 2) + pixel % side + k % 3]
                    for c in range(channels):
                        value = filled(zero, image[start + c]) if start >= 0 else zero
                        row = load(zero, kernel, (c * 9 + k) * filters + f, filters - f)
                        sums = simd.multiply_add(value, row, sums)
                store(at_least(sums, simd.floor_of(zero, end[1])), out, place + f, filters - f)

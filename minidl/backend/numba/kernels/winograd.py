"""Winograd's method. Lavin and Gray (2016), "Fast algorithms for convolutional neural networks".

Convolving is multiplying polynomials, which takes one product for each point at which we evaluate
them. So with 6 x 6 points, a tile of 4 x 4 outputs of a 3 x 3 kernel takes 36 products, not 144:

    outputs = A.T @ ((G @ kernel @ G.T) * (B.T @ inputs @ B)) @ A
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minidl.backend.numba.intrinsics import INT, at, intrinsic, is_given, nothing, on_stack
from minidl.backend.numba.jit import Floats, Ints, Kernel
from minidl.backend.numba.lanes import (
    WIDTH,
    at_least,
    filled,
    load,
    load_all,
    multiply_add,
    nonzero_bits,
    repeated,
    store,
    store_all,
    zeros,
)
from minidl.core import Array

# By a tile's side. The last point is infinity. These round less than the usual 0, 1, -1, 2, -2.
POINTS = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}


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
    cells = builder.bitcast(cells, repeated(builder, number(0)).type.as_pointer())
    flags = ("contract",)

    def times_matrix(line: Any) -> list[Any]:
        terms = [
            [builder.fmul(repeated(builder, number(k)), x, flags=flags) for k, x in pairs if k]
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
        first: int,
        count: int,
        channels: int,
        images: Floats,
        image_step: int,
        table: Ints,
        tiles: int,
        planes: Floats,
        plane_step: int,
        bias: Floats,
        has_relu: int,
    ) -> None:
        """`table` has the pixels of an image's `tiles`, or -1. A point's plane is `(count, C)`."""
        zero, cells = zeros(WIDTH), on_stack(planes, MOST_FLOATS)
        floor = zero if has_relu else filled(zero, np.float32(-np.inf))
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


MOST_FLOATS = 36 * WIDTH


def repair(
    first: int,
    count: int,
    sizes: Ints,
    x: Floats,
    x_table: Ints,
    weight: Floats,
    offsets: Ints,
    y: Floats,
    y_table: Ints,
    bias: Floats,
    has_relu: int,
) -> None:
    """The transforms spread a NaN or an infinity over its tile. Compute such outputs directly."""
    side, tiles, channels, filters = sizes[0], sizes[1], sizes[2], sizes[3]
    zero = zeros(WIDTH)
    floor = zero if has_relu else filled(zero, np.float32(-np.inf))
    for tile in range(first, first + count):
        image, out = at(x, tile // tiles * sizes[4]), at(y, tile // tiles * sizes[5])
        inputs, outputs = at(x_table, tile % tiles * (side + 2) ** 2), tile % tiles * side * side
        for pixel in range(side * side):
            place = y_table[outputs + pixel]
            for f in range(0, filters if place >= 0 else 0, WIDTH):
                if not nonzero_bits(load(zero, out, place + f, filters - f) * zero):
                    continue
                sums = load(zero, bias, f, filters - f) if is_given(bias) else zero
                for k in range(9):
                    start = inputs[(pixel // side + k // 3) * (side + 2) + pixel % side + k % 3]
                    for c in range(channels):
                        value = filled(zero, image[start + c]) if start >= 0 else zero
                        row = load(zero, weight, c * 9 * filters + offsets[k] + f, filters - f)
                        sums = multiply_add(value, row, sums)
                store(at_least(sums, floor), out, place + f, filters - f)

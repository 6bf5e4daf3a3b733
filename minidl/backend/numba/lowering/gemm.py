"""What all matrix products share: the shape of their tiles, and products of whole arrays."""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each
from minidl.backend.numba.kernels import products
from minidl.backend.numba.kernels.products import SET
from minidl.backend.numba.lanes import REGISTERS, WIDTH
from minidl.backend.program import Variable
from minidl.core import Array, ceil_div

ONCE = 1, np.zeros(3, np.int64)  # the last operands of a product that is no stack of several


def product(
    code: Assembler, out: Variable, a: Variable, rows: Array, columns: Array, b: Variable, *end: Any
) -> None:
    """`out = a @ b`, where `a` is read at `rows[i] + columns[k]`, and `out` and `b` are dense.

    The threads divide the columns of `out`, so that `b` is read only once. The `end` may be a bias
    or None, and whether a ReLU follows.
    """
    width, (bias, relu) = out.size // len(rows), end or (None, False)
    height, lanes = tile_shape(width)
    code.emit(
        products.outer_products(height, lanes),
        *(a, rows, len(rows), columns, len(columns)),
        *(At(b, step=lanes), np.arange(len(columns)) * width, Each(lanes, width)),
        *(At(out, step=lanes), np.arange(len(rows)) * width),
        *(bias and At(bias, step=lanes), SET + relu, *ONCE),
        writes=[out],
        items=ceil_div(width, lanes),
        work=width * len(columns) * (len(rows) + 4) // 16,
    )


def dots(code: Assembler, y: Variable, x: Variable, weight: Any, bias: Any, relu: bool) -> None:
    """`y = x @ weight.T + bias`, with the weight as it lies. The threads divide its filters."""
    filters, step = weight.shape[0], REGISTERS // 8
    rows, depth = y.size // filters, weight.size // filters
    code.emit(
        products.inner_products(4 if rows > 1 else 1, step),
        *(x, np.arange(rows) * depth, rows, np.zeros(1, np.int64), 1, depth),
        *(At(weight, step=step * depth), np.arange(filters) * depth, Each(step, filters)),
        *(At(y, step=step), np.arange(rows) * filters, bias and At(bias, step=step), SET + relu),
        writes=[y],
        items=ceil_div(filters, step),
        work=weight.size * (rows + 4) // 16,
    )


def tile_shape(width: int) -> tuple[int, int]:
    """The rows and the lanes of the tile that suits a product whose result has `width` columns."""
    strips = [strip_width(width, most) for most in (REGISTERS // 8, 3)]
    lanes = min(strips, key=lambda lanes: -width % lanes)  # the fewest idle lanes
    # Registers hold the tile, a row of the right matrix, and one value of the left.
    return next(rows for rows in (8, 6, 4) if (rows + 1) * lanes // WIDTH < REGISTERS), lanes


def strip_width(width: int, most_registers: int) -> int:
    """The lanes of the fewest equal strips that cover `width` columns."""
    vectors = ceil_div(width, WIDTH)
    return WIDTH * ceil_div(vectors, ceil_div(vectors, most_registers))

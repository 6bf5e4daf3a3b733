"""Instructions for the dense layer. The threads divide the weight, so that it is read only once."""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each
from minidl.backend.numba.kernels import products
from minidl.backend.numba.lanes import REGISTERS, WIDTH
from minidl.backend.program import Variable
from minidl.core import Array, ceil_div


def linear(
    code: Assembler, y: Variable, x: Variable, weight: Variable, bias: Any, relu: bool = False
) -> None:
    (filters, depth), step = weight.shape, REGISTERS // 8
    kernel = products.inner_products(4 if code.batch > 1 else 1, step)
    code.emit(
        kernel,
        *(x, np.arange(code.batch) * depth, code.batch, np.zeros(1, np.int64), 1, depth),
        *(At(weight, step=step * depth), np.arange(filters) * depth, Each(step, filters)),
        *(At(y, step=step), filters, bias and At(bias, step=step), mode(relu)),
        writes=[y],
        items=ceil_div(filters, step),
        work=_work(code, weight),
    )


def matmul(code: Assembler, y: Variable, a: Variable, b: Variable) -> None:
    rows, columns = np.arange(code.batch) * b.shape[0], np.arange(b.shape[0])
    product(code, y, a, rows, columns, b, _work(code, b))


def linear_weight_grad(code: Assembler, weight: Variable, x: Variable, grad: Variable) -> None:
    images, filters = np.arange(code.batch) * weight.shape[0], np.arange(weight.shape[0])
    product(code, weight, grad, filters, images, x, _work(code, weight))


def product(
    code: Assembler, out: Variable, a: Variable, rows: Array, columns: Array, b: Variable, work: int
) -> None:
    """`out = a @ b`, where `a` is read at `rows[i] + columns[k]`, and `out` and `b` are dense.

    The threads divide the columns of `out`. Those of a batch of images `b` are its channels.
    """
    width = b.shape[1]
    height, lanes = tile_shape(width)
    code.emit(
        products.outer_products(height, lanes),
        *(a, rows, len(rows), columns, len(columns)),
        *(At(b, step=lanes), np.arange(len(columns)) * width, Each(lanes, width)),
        *(At(out, step=lanes), np.arange(len(rows)) * width, None, products.SET),
        writes=[out],
        items=ceil_div(width, lanes),
        work=work,
    )


def _work(code: Assembler, weight: Variable) -> int:
    return weight.size * (code.batch + 4) // 16


def mode(relu: bool) -> int:
    """How a layer's product ends."""
    return products.SET_RELU if relu else products.SET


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

"""Instructions for pooling, upsampling and padding."""

from typing import Any

import numpy as np

from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, Each, image_size
from minidl.backend.numba.kernels import pixels
from minidl.backend.program import Variable
from minidl.core import Array, Window

LONGEST_SUM = 32  # terms in float32


def max_pool(
    code: Assembler,
    y: Variable,
    argmax: Variable,
    x: Variable,
    window: Window,
    bias: Variable | None = None,
    relu: bool = False,
) -> None:
    table = tables.pixels_of_windows(window)
    first_real = (table >= 0).argmax(axis=1)[:, None]  # it stands in for padding
    offsets = np.where(table >= 0, np.arange(window.cells), first_real)
    table = np.take_along_axis(table, offsets, axis=1)
    operands = *reading(x, table), offsets.astype(np.float32), bias, relu, y, argmax
    code.emit(pixels.max_pools(_unrolled(table, 4)), *operands, writes=[y, argmax])


def max_pool_grad(
    code: Assembler, x: Variable, grad: Variable, argmax: Variable, window: Window
) -> None:
    table, offsets = tables.windows_of_pixels(window)
    operands = *reading(grad, table), offsets.astype(np.float32), argmax, x
    code.emit(pixels.max_pool_grads(_unrolled(table, 1)), *operands, writes=[x])
    if x.size >= 3 * grad.size:
        code.sparse.add(x)


def sum_pool(code: Assembler, y: Variable, x: Variable, window: Window) -> None:
    sum_pixels(code, y, x, tables.pixels_of_windows(window))


def spread(code: Assembler, x: Variable, y: Variable, window: Window) -> None:
    sum_pixels(code, x, y, tables.windows_of_pixels(window)[0])


def sum_pixels(code: Assembler, y: Variable, x: Variable, table: Array) -> None:
    """Each pixel of `y` is the sum of the pixels of `x` that `table` lists for it."""
    kernel = pixels.pixel_sums(_unrolled(table, 1), table.shape[1] > LONGEST_SUM)
    code.emit(kernel, *reading(x, table), y, writes=[y])


def reading(x: Variable, table: Array) -> tuple[Any, ...]:
    """The operands with which every kernel in `kernels/pixels.py` starts."""
    return Each(1), x.shape[1], x, image_size(x), table * x.shape[1], *table.shape


def _unrolled(table: Array, usual: int) -> int:
    """The usual number of taps has a kernel of its own, without the loop over them."""
    return usual if table.shape[1] == usual else 0

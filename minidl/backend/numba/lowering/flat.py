"""Instructions that see memory as flat, or only rearrange it."""

import math
from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each, Partial, image_size, pixel_count
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.kernels import elementwise, formulas
from minidl.backend.program import Variable
from minidl.core.formulas import Formula
from minidl.core.shapes import Shape, ceil_div

KERNELS = (
    *("add", "relu", "relu_grad", "activation", "activation_grad"),
    *("reshape", "concatenate", "slice_channels", "sgd_step", "adam_step"),
)
BLOCK = 1024  # elements: the unit in which threads divide a weight


def add(code: Assembler, out: Variable, a: Variable, b: Variable, relu: bool = False) -> None:
    count, items = (Each(image_size(a)), None) if a.per_image else (a.size, 1)
    code.emit(elementwise.add, count, a, b, relu, out, writes=[out], items=items)


def relu(code: Assembler, y: Variable, x: Variable) -> None:
    relu_grad(code, y, x, x)


def relu_grad(code: Assembler, out: Variable, grad: Variable, y: Variable) -> None:
    _each_element(code, elementwise.gate, [], grad, y, out=out)


def activation(code: Assembler, y: Variable, x: Variable, formula: Formula) -> None:
    _formula(code, y, x, None, formula.value)


def activation_grad(
    code: Assembler, out: Variable, grad: Variable, x: Variable, formula: Formula
) -> None:
    _formula(code, out, x, grad, formula.derivative)


def _formula(
    code: Assembler, out: Variable, x: Variable, factor: Variable | None, function: Any
) -> None:
    lines, numbers = formulas.write_code(function)
    _each_element(code, formulas.formula(lines), [np.array(numbers)], x, factor, out=out)


def _each_element(
    code: Assembler, kernel: Kernel, tables: list[Any], *arrays: Variable | None, out: Variable
) -> None:
    """`kernel(count, *tables, *arrays, out)`, image by image or else block by block."""
    if out.per_image:
        code.emit(kernel, Each(image_size(out)), *tables, *arrays, out, writes=[out])
        return
    blocks, size = [x and At(x, step=BLOCK) for x in (*arrays, out)], out.size
    items = ceil_div(size, BLOCK)
    code.emit(kernel, Each(BLOCK, size), *tables, *blocks, writes=[out], items=items, work=size)


def concatenate(code: Assembler, y: Variable, *parts: Variable) -> None:
    start = 0
    for x in parts:
        operands = Each(pixel_count(x)), x.shape[1], x, x.shape[1], At(y, start), y.shape[1]
        code.emit(elementwise.copy_runs, *operands, writes=[y])
        start += x.shape[1]


def slice_channels(code: Assembler, y: Variable, x: Variable, start: int, stop: int) -> None:
    operands = Each(pixel_count(x)), stop - start, At(x, start), x.shape[1], y, stop - start
    code.emit(elementwise.copy_runs, *operands, writes=[y])


def reshape(code: Assembler, y: Variable, x: Variable, shape: Shape) -> None:
    """A reshape reads in row-major order, but the channels of both sides lie last in memory."""
    sides = [(x.shape[1], pixel_count(x)), (pixel_count(y), y.shape[1])]
    transposes = [side for side in sides if min(side) > 1] or [(1, image_size(x))]
    for step, (rows, columns) in enumerate(transposes, start=1):
        out = y if step == len(transposes) else code.images(image_size(x), ())
        sizes, steps = np.array([rows, columns]), np.array([rows * columns, 1, rows])
        code.emit(elementwise.permute, Each(1), x, sizes, steps, 1, 0, out, writes=[out])
        x = out


def sgd_step(code: Assembler, numbers: Variable, *arrays: Variable) -> None:
    _step(code, elementwise.sgd_step, numbers, arrays)


def adam_step(code: Assembler, numbers: Variable, *arrays: Variable) -> None:
    _step(code, elementwise.adam_step, numbers, arrays)


def _step(code: Assembler, kernel: Any, numbers: Variable, arrays: tuple[Variable, ...]) -> None:
    size, blocks = arrays[0].size, [At(x, step=BLOCK) for x in arrays]
    items = ceil_div(size, BLOCK)
    code.emit(kernel, Each(BLOCK, size), numbers, *blocks, writes=[], items=items, work=size)


def permuted(
    code: Assembler, x: Variable, shape: Shape, order: Shape, out: Variable | None = None
) -> Variable:
    """A weight of `shape` with its three axes in another `order`. A Partial's chunks are added."""
    sizes = [shape[axis] for axis in order]
    steps = np.array([math.prod(shape[axis + 1 :]) for axis in order])
    out, chunks = out or Variable(tuple(sizes), False), code.chunks if isinstance(x, Partial) else 1
    source, target = At(x, step=int(steps[0])), At(out, step=sizes[1] * sizes[2])
    operands = Each(1), source, np.array(sizes[1:]), steps, chunks, x.size, target
    code.emit(elementwise.permute, *operands, writes=[out], items=sizes[0], work=out.size * chunks)
    return out


def accumulator(code: Assembler, size: int) -> Partial:
    """`size` zeros for each chunk, and a few more so that no two chunks write one cache line."""
    total = Partial((ceil_div(size, 16) * 16,), False)
    operands = Each(total.size), At(total, step=total.size)
    code.emit(elementwise.clear, *operands, writes=[total], items=code.chunks, work=size)
    return total

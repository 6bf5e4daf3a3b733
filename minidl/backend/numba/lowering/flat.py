"""Instructions that see memory as flat, or only rearrange it."""

import functools
import math
from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each, Partial, image_size, pixel_count
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.kernels import elementwise, formulas
from minidl.backend.numba.kernels import softmax as softmaxes
from minidl.backend.program import Variable
from minidl.core import Shape, ceil_div
from minidl.core.formulas import Formula

BLOCK = 1024  # elements: the unit in which threads divide a weight
_EXP_NUMBERS = np.array(softmaxes.EXP_NUMBERS)


def _arithmetic(
    symbol: str, code: Assembler, y: Variable, a: Variable, b: Any, relu: bool = False
) -> None:
    sizes = [pixel_count(y), y.shape[1]]
    steps = [_steps(x, y) if isinstance(x, Variable) else (0, 0, 0) for x in (a, b)]
    if all(step[1:] in ((0, 0), _steps(y, y)[1:]) for step in steps):  # then one run is enough
        sizes, steps = [1, image_size(y)], [(step[0], 0, int(any(step[1:]))) for step in steps]
    operands = Each(1), *sizes, a, b, np.array(steps), relu, y
    code.emit(elementwise.arithmetic("+-*/".index(symbol)), *operands, writes=[y])


def _steps(x: Variable, y: Variable) -> tuple[int, int, int]:
    """How far `x` moves in memory for each image, pixel and channel of the `y` it broadcasts to."""
    _, channels, *size = (1,) * (len(y.shape) - len(x.shape)) + x.shape
    return image_size(x) * x.per_image, channels * (math.prod(size) > 1), int(channels > 1)


add, subtract, multiply, divide = (functools.partial(_arithmetic, symbol) for symbol in "+-*/")


def broadcast_to(code: Assembler, y: Variable, x: Variable, shape: Shape) -> None:
    multiply(code, y, x, np.ones(1))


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


def gather(code: Assembler, y: Variable, x: Variable, key: tuple[slice, slice]) -> None:
    start = range(x.shape[1])[key[1]].start
    operands = Each(pixel_count(x)), y.shape[1], At(x, start), x.shape[1], y, y.shape[1]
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


def softmax(code: Assembler, y: Variable, x: Variable) -> None:
    """Of `(rows, length)`."""
    code.emit(softmaxes.softmax, Each(1), x.shape[1], _EXP_NUMBERS, x, y, writes=[y])


def cross_entropy(
    code: Assembler, out: Variable, logits: Variable, targets: Variable, grad: Variable | None
) -> None:
    """Of `(classes, samples)`. Given a `grad`, its gradient."""
    classes, samples = logits.shape
    blocks = [array and At(array, step=BLOCK) for array in (logits, targets, grad, out)]
    code.emit(
        softmaxes.cross_entropy,
        *(Each(BLOCK, samples), classes, samples, _EXP_NUMBERS, *blocks),
        writes=[out],
        items=ceil_div(samples, BLOCK),
        work=4 * logits.size,
    )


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

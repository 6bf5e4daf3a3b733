"""Instructions on arrays that are no images, such as weights. The threads divide the elements."""

from collections.abc import Collection
from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each, Partial
from minidl.backend.numba.kernels import flat, softmax
from minidl.backend.numba.kernels.flat import BLOCK
from minidl.backend.numba.views import dense_strides, turning_order
from minidl.backend.program import Variable
from minidl.core import Shape, ceil_div

_KEYS = np.random.default_rng(0).integers(1, 2**32, BLOCK)


def cross_entropy(
    code: Assembler, out: Variable, logits: Variable, targets: Variable, grad: Variable | None
) -> None:
    """Of `(classes, samples)`. Given a `grad`, its gradient."""
    classes, samples = logits.shape
    blocks = [array and At(array, step=BLOCK) for array in (logits, targets, grad, out)]
    code.emit(
        softmax.cross_entropy,
        *(Each(BLOCK, samples), classes, samples, np.array(softmax.EXP_NUMBERS), *blocks),
        writes=[out],
        items=ceil_div(samples, BLOCK),
        work=4 * logits.size,
    )


def sgd_step(code: Assembler, numbers: Variable, *arrays: Variable) -> None:
    _step(code, flat.sgd_step, numbers, arrays)


def adam_step(code: Assembler, numbers: Variable, *arrays: Variable) -> None:
    _step(code, flat.adam_step, numbers, arrays)


def _step(code: Assembler, kernel: Any, numbers: Variable, arrays: tuple[Variable, ...]) -> None:
    size, blocks = arrays[0].size, [At(x, step=BLOCK) for x in arrays]
    items = ceil_div(size, BLOCK)
    code.emit(kernel, Each(BLOCK, size), numbers, *blocks, writes=[], items=items, work=size)


def permuted(
    code: Assembler, x: Variable, shape: Shape, order: Shape, out: Variable | None = None
) -> Variable:
    """A weight of `shape` with its three axes in another `order`. A Partial's chunks are added."""
    moved = [axis for axis in order if shape[axis] > 1]
    if out is None and moved == sorted(moved):
        return x
    out, chunks = out or Variable((x.size,)), code.chunks if isinstance(x, Partial) else 1
    steps = [dense_strides(shape, range(3)), dense_strides(shape, order)]
    axes, steps = turning_order(shape, np.array(steps))
    sizes, divided = [shape[axis] for axis in axes], int(shape[axes[0]] < shape[axes[1]] // 16)
    unit = 16 if divided else 1  # the threads divide the planes, or else strips of rows
    source, target = (
        At(y, step=int(unit * by[divided])) for y, by in [(x, steps[0]), (out, steps[1])]
    )
    items, sizes[divided] = ceil_div(sizes[divided], unit), Each(unit, sizes[divided])
    operands = *sizes, steps, source, target, chunks, x.size
    code.emit(flat.permute, *operands, writes=[out], items=items, work=out.size * chunks)
    return out


def accumulator(code: Assembler, size: int) -> Partial:
    """`size` zeros for each chunk, and a few more so that no two chunks write one cache line."""
    total = Partial((ceil_div(size, 16) * 16,), False)
    operands = Each(total.size), At(total, step=total.size)
    code.emit(flat.clear, *operands, writes=[total], items=code.chunks, work=size)
    return total


def prepare_once(
    code: Assembler, weights: Collection[Variable], outputs: Collection[Variable], flag: Any
) -> tuple[Any, ...]:
    """Set apart the work on `weights` alone, which need not be repeated while they stay the same.

    Returns three lists of instructions: those that set the `flag` if a weight has changed, that
    work, and all the rest. The fourth list has the variables to keep from one call to the next.
    """
    fixed, preparing, rest = set(weights), [], []
    for x in code.instructions:
        read = set(x.inputs) - set(x.outputs)
        if read and read <= fixed and not x.per_image and set(x.outputs).isdisjoint(outputs):
            preparing.append(x)
            fixed.update(x.outputs)
        else:
            rest.append(x)
    used, still_used = ({x for y in group for x in y.inputs} for group in (preparing, rest))
    kept, code.instructions = [y for x in preparing for y in x.outputs if y in still_used], []
    for x in [x for x in weights if x in used]:
        blocks = ceil_div(x.size, BLOCK)
        kept.append(checksums := Variable((2 * blocks,)))
        operands = Each(BLOCK, x.size), At(x, step=BLOCK), _KEYS, At(checksums, step=2), flag
        code.emit(flat.watch, *operands, writes=[checksums], items=blocks, work=x.size // 2)
    return code.instructions, preparing, rest, kept

"""Instructions on weights alone. The threads divide their elements."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each, Partial
from minidl.backend.numba.kernels import flat
from minidl.backend.numba.kernels.flat import BLOCK
from minidl.backend.numba.views import turning_order
from minidl.backend.program import Variable
from minidl.core import Shape, ceil_div

_KEYS = np.random.default_rng(0).integers(1, 2**32, BLOCK)


def _step(kernel: Any, code: Assembler, numbers: Variable, *arrays: Variable) -> list[Any]:
    size, blocks = arrays[0].size, [At(x, step=BLOCK) for x in arrays]
    items = ceil_div(size, BLOCK)
    code.emit(kernel, Each(BLOCK, size), numbers, *blocks, writes=[], items=items, work=size)
    return []


sgd_step, adam_step = partial(_step, flat.sgd_step), partial(_step, flat.adam_step)


def permuted(
    code: Assembler, x: Variable, shape: Shape, order: Shape, out: Variable | None = None
) -> Variable:
    """A weight of `shape` with its three axes in another `order`. A Partial's chunks are added."""
    source = np.empty(shape, np.int8).transpose(order)  # for its strides
    if out is None and source.flags.c_contiguous:
        return x
    out, chunks = out or Variable((x.size,)), code.chunks if isinstance(x, Partial) else 1
    steps = np.array([source.strides, np.empty(source.shape, np.int8).strides])
    sizes, steps = turning_order(source.shape, steps)
    axis, unit = (1, 16) if 16 * sizes[0] < sizes[1] else (0, 1)  # which the threads divide
    ends = At(x, step=unit * int(steps[0, axis])), At(out, step=unit * int(steps[1, axis]))
    items, sizes[axis] = ceil_div(sizes[axis], unit), Each(unit, sizes[axis])
    operands = *sizes, steps, *ends, chunks, x.size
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
    for weight in filter(used.__contains__, weights):
        blocks = ceil_div(weight.size, BLOCK)
        kept.append(checksums := Variable((2 * blocks,)))
        operands = Each(BLOCK, weight.size), At(weight, step=BLOCK), _KEYS, At(checksums, step=2)
        code.emit(flat.watch, *operands, flag, writes=[checksums], items=blocks, work=weight.size)
    return code.instructions, preparing, rest, kept

"""Instructions: one kernel each, with operands that say where a range of items lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.cpu.threads import MAX_PARTS, get_num_threads
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.views import View
from minidl.backend.program import Variable
from minidl.core import Shape, ceil_div

TILE_BYTES = 3 << 16  # of one instruction's images at a time, so that the next finds them in cache
LEAST_WORK = 30_000  # processor cycles. Handing over less takes longer than doing it


@dataclass(eq=False)
class Partial(Variable):
    """Floats of which each chunk of the batch has its own, such as a weight's gradient so far."""


class At(NamedTuple):
    """The address of `array[offset + step * first item + part_step * part]`, or else that number.

    In an instruction on images, a variable steps by itself.
    """

    array: Any
    offset: int = 0
    step: int = 0
    part_step: int = 0


class Each(NamedTuple):
    """The number `step` times the number of items, of which the last may reach only to `total`."""

    step: int
    total: int = 1 << 62


@dataclass(eq=False)
class Instruction:
    """Each step's `kernel(*operands)` on a range of `items`: by default, of the batch's images.

    An operand is an integer, None, a Variable, a constant array, an `At` or an `Each`. A thread
    takes between `least` and `most` items at a time. Others than images go to `parts` threads.
    """

    steps: list[tuple[Kernel, Sequence[Any]]]
    inputs: list[Variable]
    outputs: list[Variable]
    items: int | None
    parts: int
    least: int
    most: int

    @property
    def per_image(self) -> bool:
        """Whether each thread runs it on its own chunk of the batch."""
        return self.items is None


class Assembler:
    """Collects the instructions of a program that cuts a `batch` into `chunks`."""

    def __init__(self, batch: int, chunks: int, is_compiled: bool) -> None:
        self.batch, self.chunks, self.is_compiled = batch, chunks, is_compiled
        self.instructions: list[Instruction] = []
        self.sparse: set[Variable] = set()  # gradients that max pooling has left mostly zero

    def emit(
        self,
        kernel: Kernel,
        *operands: Any,
        writes: Sequence[Variable],
        items: int | None = None,
        work: int = 0,
        images: tuple[int, int] | None = None,
    ) -> None:
        """Add an instruction. `work` counts its cycles, and `images` is its `(least, most)`."""
        step = kernel, list(map(_in_base, operands))
        arrays = [x.array if isinstance(x, At) else x for x in step[1]]
        inputs, outputs = [x for x in arrays if isinstance(x, Variable)], list(map(_base, writes))
        parts = max(1, min(get_num_threads(), MAX_PARTS, items or 1, work // LEAST_WORK))
        least, most = (1, items) if items else images or self.tile(*inputs)
        self.instructions.append(Instruction([step], inputs, outputs, items, parts, least, most))

    def chain(self, count: int, items: int, parts: int, most: int) -> None:
        """Join the last `count` instructions, to take `most` items at a time through them all."""
        joined = Instruction([], [], [], items, parts, 1, most)
        for instruction in self.instructions[-count:]:
            joined.steps += instruction.steps
            joined.inputs += instruction.inputs
            joined.outputs += instruction.outputs
        self.instructions[-count:] = [joined]

    def tile(self, *variables: Variable, least: int = 1) -> tuple[int, int]:
        """The fewest and the most images that an instruction on `variables` should take."""
        nbytes = 4 * sum(image_size(x) for x in set(map(_base, variables)) if x.per_image)
        chunk = ceil_div(self.batch, self.chunks)
        return min(least, chunk), min(max(least, TILE_BYTES // max(nbytes, 1)), chunk)

    def new(self, shape: Shape, order: Sequence[int] | None = None) -> View:
        """A new array for the batch, whose axes lie in `order`. Without one, a row-major weight."""
        if order is None:
            return View(shape, base=Variable(shape), array=np.empty(shape, np.int8))
        array = np.empty([shape[axis] for axis in order], np.int8).transpose(np.argsort(order))
        base = Variable((self.batch, array.size // self.batch), per_image=True)
        return View(shape, True, base=base, array=array)


def _base(x: Variable) -> Any:
    return x.base if isinstance(x, View) else x


def _in_base(operand: Any) -> Any:
    """An operand with the base of a View in that View's place."""
    at = operand if isinstance(operand, At) else At(operand)
    if not isinstance(at.array, View):
        return operand
    return at._replace(array=at.array.base, offset=at.array.offset + at.offset)


def image_size(x: Variable) -> int:
    """The elements of one image of `x`."""
    return math.prod(x.shape[1:])


def pixel_count(x: Variable) -> int:
    """The pixels of one image of `x`."""
    return math.prod(x.shape[2:])

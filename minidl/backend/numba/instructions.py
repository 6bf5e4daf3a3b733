"""Instructions: one kernel each, with operands that say where a range of items lies."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.cpu.threads import MAX_PARTS, get_num_threads
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.views import View
from minidl.backend.program import Variable
from minidl.core import Shape, ceil_div

TILE_BYTES = 3 << 16  # of one instruction's images at a time, so that the next finds them in cache
LEAST_WORK = 1500  # processor cycles that each further thread adds, as in `count_chunks`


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
        self.chunk = ceil_div(batch, chunks)  # the most images in one
        self.instructions: list[Instruction] = []
        self.own, self._own_used = Variable((0,)), 0  # memory of which each thread has its own
        self.sparse: set[Variable] = set()  # gradients that max pooling has left mostly zero

    def emit(
        self,
        kernel: Kernel,
        *operands: Any,
        writes: Sequence[Any],
        items: int | None = None,
        work: int = 0,
        images: tuple[int, int] | None = None,
    ) -> None:
        """Add an instruction. `work` counts its cycles, and `images` is its `(least, most)`."""
        step = kernel, list(map(_in_base, operands))
        inputs, outputs = self._variables(operands), self._variables(writes)
        repaid = max(1, math.isqrt(work // LEAST_WORK))
        parts = min(get_num_threads(), MAX_PARTS, items or 1, repaid)
        least, most = (1, items) if items else images or self.tile(*inputs)
        self.instructions.append(Instruction([step], inputs, outputs, items, parts, least, most))

    def _variables(self, operands: Sequence[Any]) -> list[Variable]:
        arrays = [x.array if isinstance(x, At) else x for x in map(_in_base, operands)]
        return [x for x in arrays if isinstance(x, Variable) and x is not self.own]

    @contextlib.contextmanager
    def together(self, items: Any, threads: int, least: int = 1, most: int = 1) -> Iterator[None]:
        """Join the block's instructions into one, which takes some items at a time through all."""
        first = len(self.instructions)
        yield
        joined = Instruction([], [], [], items, min(threads, MAX_PARTS, items or 1), least, most)
        for instruction in self.instructions[first:]:
            joined.steps += instruction.steps
            joined.inputs += instruction.inputs
            joined.outputs += instruction.outputs
        self.instructions[first:], self._own_used = [joined], 0

    def scratch(self, size: int) -> At:
        """Floats of each thread's own, for the next instructions that run `together`."""
        start, self._own_used = self._own_used, self._own_used + ceil_div(size, 16) * 16
        self.own.shape = (max(self.own.size, self._own_used),)
        return At(self.own, start)

    def tile(self, *variables: Variable, least: int = 1) -> tuple[int, int]:
        """The fewest and the most images that an instruction on `variables` should take."""
        nbytes = 4 * sum(image_size(x) for x in set(self._variables(variables)) if x.per_image)
        return min(least, self.chunk), min(max(least, TILE_BYTES // max(nbytes, 1)), self.chunk)

    def new(self, shape: Shape, order: Sequence[int] | None = None) -> View:
        """A new array for the batch, whose axes lie in `order`. Without one, a row-major weight."""
        if order is None:
            return View(shape, base=Variable(shape), array=np.empty(shape, np.int8))
        array = np.empty([shape[axis] for axis in order], np.int8).transpose(np.argsort(order))
        base = Variable((self.batch, array.size // self.batch), per_image=True)
        return View(shape, True, base=base, array=array)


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

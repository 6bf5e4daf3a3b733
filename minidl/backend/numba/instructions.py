"""Instructions: one kernel each, with operands that say where a range of items lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.backend.cpu.threads import MAX_PARTS, get_num_threads
from minidl.backend.numba.jit import Kernel
from minidl.backend.program import Variable
from minidl.core import Shape, ceil_div

TILE_BYTES = 3 << 16  # of one instruction's images at a time, so that the next finds them in cache
LEAST_WORK = 30_000  # processor cycles. Handing over less takes longer than doing it


@dataclass(eq=False)
class Partial(Variable):
    """Floats of which each chunk of the batch has its own, such as a weight's gradient so far."""


class At(NamedTuple):
    """The address of `array[offset + step * first item]`. A batch's variable steps by itself."""

    array: Any
    offset: int = 0
    step: int = 0


class Each(NamedTuple):
    """The number `step` times the number of items, of which the last may reach only to `total`."""

    step: int
    total: int = 1 << 62


@dataclass(eq=False)
class Instruction:
    """`kernel(*operands)` on `items` things at a time: by default, on the batch's images.

    An operand is an integer, None, a Variable, a constant array, an `At` or an `Each`. A thread
    takes between `least` and `most` images at a time. Other items go to `parts` threads.
    """

    kernel: Kernel
    operands: Sequence[Any]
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

    def __init__(self, batch: int, chunks: int) -> None:
        self.batch, self.chunks = batch, chunks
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
        arrays = [x.array if isinstance(x, At) else x for x in operands]
        variables = [x for x in arrays if isinstance(x, Variable)]
        parts = max(1, min(get_num_threads(), MAX_PARTS, items or 1, work // LEAST_WORK))
        least, most = images or self.tile(*variables)
        self.instructions.append(
            Instruction(kernel, operands, variables, list(writes), items, parts, least, most)
        )

    def tile(self, *variables: Variable, least: int = 1) -> tuple[int, int]:
        """The fewest and the most images that an instruction on `variables` should take."""
        nbytes = 4 * sum(image_size(x) for x in set(variables) if x.per_image)
        chunk = ceil_div(self.batch, self.chunks)
        return min(least, chunk), min(max(least, TILE_BYTES // max(nbytes, 1)), chunk)

    def images(self, channels: int, size: Shape) -> Variable:
        """A new variable for the batch."""
        return Variable((self.batch, channels, *size), per_image=True)


def image_size(x: Variable) -> int:
    """The elements of one image of `x`."""
    return math.prod(x.shape[1:])


def pixel_count(x: Variable) -> int:
    """The pixels of one image of `x`."""
    return math.prod(x.shape[2:])

"""Links a program: groups its instructions into loops, places its variables, writes the code."""

import array
import ctypes
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.cpu.schedule import phases
from minidl.backend.numba import machine, tables
from minidl.backend.numba.instructions import At, Each, Instruction, Partial, image_size
from minidl.backend.numba.jit import address_of
from minidl.backend.numba.lowering import lower
from minidl.backend.numpy.layout import dense
from minidl.backend.program import Program, Variable
from minidl.core import Array, Shape, ceil_div

NOWHERE, WORKSPACE = 0, 1  # the first slots. The inputs' and the outputs' addresses follow
ALIGNMENT = 16  # floats in a cache line


@dataclass(eq=False)
class Loop:
    """Instructions through which a thread takes a few items at a time, while they are in cache."""

    instructions: list[Instruction]
    items: int
    parts: int

    @property
    def tile(self) -> int:
        """How many items go at a time."""
        chunk, first = ceil_div(self.items, self.parts), self.instructions[0]
        most = min(x.most for x in self.instructions) if first.per_image else chunk
        return ceil_div(chunk, ceil_div(chunk, most))

    def accepts(self, new: Instruction) -> bool:
        """Whether one number of images suits `new` and the instructions so far."""
        together = [*self.instructions, new]
        return max(x.least for x in together) <= min(x.most for x in together)


def _loops(phase: list[Instruction], batch: int, chunks: int) -> list[Loop]:
    loops = [Loop([x], x.items, x.parts) for x in phase if x.items is not None]
    on_images: list[Loop] = []
    for instruction in [x for x in phase if x.per_image]:
        if on_images and on_images[-1].accepts(instruction):
            on_images[-1].instructions.append(instruction)
        else:
            on_images.append(Loop([instruction], batch, chunks))
    return loops + on_images


class LinkedProgram:
    """A program as code for `machine.py`. Its one workspace comes from the pool at each call."""

    def __init__(self, program: Program) -> None:
        self.program = program
        outside = [*program.inputs, *program.outputs]
        schedule = [_loops(x, program.batch, program.chunks) for x in phases(lower(program))]
        # For each variable: its slot, then in floats its offset and its steps by image and by part
        self._places = {
            x: (slot, 0, image_size(x) if x.per_image else 0, 0)
            for slot, x in enumerate(outside, start=WORKSPACE + 1)
        }
        self._workspace = self._place([loop for phase in schedule for loop in phase])
        self._tables: dict[int, Array] = {}
        self._parts = max((loop.parts for phase in schedule for loop in phase), default=1)
        self._code = array.array("q", [len(schedule)])
        for phase in schedule:
            body = [number for loop in phase for number in self._encoded(loop)]
            self._code.extend([len(phase), max(x.parts for x in phase), 3 + len(body), *body])
        self.nbytes = 8 * len(self._code) + sum(table.nbytes for table in self._tables.values())

        self._inputs = [(x.shape, self._is_turned(x)) for x in program.inputs]
        self._outputs = [(self._memory_shape(x), self._is_turned(x)) for x in program.outputs]

    def _memory_shape(self, x: Variable) -> Shape:
        return (x.shape[0], *x.shape[2:], x.shape[1]) if self._is_turned(x) else x.shape

    def _is_turned(self, x: Variable) -> bool:
        """Whether its callers see `x` as a channels-first view of our memory."""
        return x.per_image and len(x.shape) > 2 and x not in self.program.private

    def _place(self, loops: list[Loop]) -> int:
        """Give each inner variable a place in the workspace, and return its size in floats.

        What only one loop uses needs room for one tile in each chunk, and only while it is live.
        """
        chunks, inner = self.program.chunks, {}
        for loop in loops:
            used = [x for instruction in loop.instructions for x in instruction.inputs]
            inner[loop] = [x for x in dict.fromkeys(used) if x not in self._places]
        users = Counter(x for variables in inner.values() for x in variables)
        scratch: dict[Variable, tuple[int, int]] = {}
        for loop in [loop for loop in loops if loop.instructions[0].per_image]:
            scratch |= _packed(loop, [x for x in inner[loop] if x.per_image and users[x] == 1])
        room = max((stop for _, stop in scratch.values()), default=0)
        self._places |= {x: (WORKSPACE, start, 0, room) for x, (start, _) in scratch.items()}
        size = room * chunks
        for x in [x for x in users if x not in scratch]:
            part_step = x.size if isinstance(x, Partial) else 0
            self._places[x] = WORKSPACE, size, image_size(x) if x.per_image else 0, part_step
            size += _aligned(part_step * chunks or x.size)
        return size

    def _encoded(self, loop: Loop) -> list[int]:
        body = []
        for instruction in loop.instructions:
            body += [len(instruction.operands), address_of(instruction.kernel)]
            for operand in instruction.operands:
                body += self._operand(operand, instruction.per_image)
        return [len(loop.instructions), loop.parts, loop.items, loop.tile, 5 + len(body), *body]

    def _operand(self, operand: Any, per_image: bool) -> tuple[int, int, int, int]:
        if operand is None or isinstance(operand, int):
            return NOWHERE, operand or 0, 0, 0
        if isinstance(operand, Each):
            return machine.COUNT, operand.total, operand.step, 0
        x, offset, step = operand if isinstance(operand, At) else At(operand)
        if isinstance(x, Variable):
            slot, start, image_step, part_step = self._places[x]
            steps = (4 * image_step, 4 * part_step) if per_image else (4 * step, 0)
            return slot, 4 * (start + offset), *steps
        dtype = np.float32 if x.dtype.kind == "f" else np.int64
        table = self._tables.setdefault(id(x), np.ascontiguousarray(x, dtype))
        return NOWHERE, table.ctypes.data + offset * table.itemsize, step * table.itemsize, 0

    def __call__(self, *inputs: Array) -> list[Array]:
        arrays = [empty((self._workspace + ALIGNMENT,), np.float32)]
        for x, (shape, is_turned) in zip(inputs, self._inputs, strict=True):
            if x.shape != shape or x.dtype.char != "f":
                raise ValueError(f"expected float32 of shape {shape}, got {x.dtype} {x.shape}")
            arrays.append(dense(tables.channels_last(x) if is_turned else x))
        outputs = [empty(shape, np.float32) for shape, _ in self._outputs]
        slots = array.array("q", [0, *map(_address, arrays), *map(_address, outputs)])
        slots[WORKSPACE] += -slots[WORKSPACE] % (4 * ALIGNMENT)
        machine.run(self._code.buffer_info()[0], slots.buffer_info()[0], self._parts)
        return [
            tables.channels_first(y) if is_turned else y
            for y, (_, is_turned) in zip(outputs, self._outputs, strict=True)
        ]


def _packed(loop: Loop, variables: list[Variable]) -> dict[Variable, tuple[int, int]]:
    """A range of floats for a tile of each variable. Those that are never live together overlap."""
    ranges: dict[Variable, tuple[int, int]] = {}
    lives = {x: [i for i, y in enumerate(loop.instructions) if x in y.inputs] for x in variables}
    for x in variables:
        start, size = 0, _aligned(loop.tile * image_size(x))
        for begin, end in sorted(ranges[y] for y in ranges if lives[y][-1] >= lives[x][0]):
            if start + size > begin:
                start = max(start, end)
        ranges[x] = start, start + size
    return ranges


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _address(x: Array) -> int:
    if not x.flags.writeable:
        return int(x.ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(x))  # several times faster

"""Links a program: groups its instructions into loops, places its variables, writes the code."""

import array
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.cpu.schedule import phases
from minidl.backend.numba import machine
from minidl.backend.numba.instructions import Assembler, At, Each, Instruction, Partial, image_size
from minidl.backend.numba.jit import address_of
from minidl.backend.numba.lowering import lower
from minidl.backend.numba.lowering.weights import prepare_once
from minidl.backend.numba.machine import ALIGNMENT, IS_STALE, NOWHERE, PREPARED, SELF, WORKSPACE
from minidl.backend.numba.views import View
from minidl.backend.program import Program, Variable
from minidl.core import FLOAT32, Array, ceil_div

MOST_LAYOUTS = 4
SHARED = 1 << 25  # floats. Large workspaces ask for one size, so they reuse the same pages
LARGEST_PREPARED_BATCH = 16  # a larger one hardly notices the work on the weights
_STALE = Variable((2,))  # the slot IS_STALE, as an operand
_layout = operator.attrgetter("shape", "strides", "dtype")


class LinkedProgram:
    """A program that reads its inputs as they lie. So it has code for each layout that it meets."""

    def __init__(self, program: Program) -> None:
        self.program, self.nbytes, self._codes = program, 0, list[_Code]()

    def __call__(self, *inputs: Array) -> list[Array]:
        layouts = list(map(_layout, inputs))
        for code in self._codes:
            if code.layouts == layouts:
                return code.run(inputs)
        code = _Code(self.program, inputs)
        self._codes = [code, *self._codes][:MOST_LAYOUTS]
        self.nbytes = sum(each.nbytes for each in self._codes)
        return code.run(inputs)


@dataclass(eq=False)
class Loop:
    """Instructions through which a thread takes a few items at a time, while they are in cache."""

    instructions: list[Instruction]
    items: int
    parts: int

    @property
    def tile(self) -> int:
        """How many items go at a time."""
        chunk, most = ceil_div(self.items, self.parts), min(x.most for x in self.instructions)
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


class _Code:
    """A program as code for `machine.py`. Its one workspace comes from the pool at each call."""

    def __init__(self, program: Program, arrays: Sequence[Array]) -> None:
        self.layouts, self._chunks = list(map(_layout, arrays)), program.chunks
        # For each variable: its slot, then in floats its offset and its steps by image and by part
        self._places = {_STALE: (SELF, 2 * IS_STALE, 0, 0)}
        self._copied: list[int] = []  # the inputs that the kernels cannot read as they are
        assembler = Assembler(program.batch, program.chunks, program.is_compiled)
        inputs = [self._input(program, i, x) for i, x in enumerate(arrays)]
        outputs = lower(assembler, program, inputs)
        bases = list(dict.fromkeys(y.base for y in outputs))
        for slot, y in enumerate(bases, start=PREPARED + 1 + len(inputs)):
            self._places[y] = slot, 0, image_size(y) * y.per_image, 0
        self._sizes, self._outputs = [y.shape for y in bases], list[Any]()
        for y in outputs:  # a weight is the whole of its base
            place = 4 * y.offset, tuple(4 * step for step in y.strides)
            self._outputs.append((y.shape, bases.index(y.base), y.per_image and place))
        are_masks = [y.dtype.kind == "b" and y not in program.private for y in program.outputs]
        self._masks = np.flatnonzero(are_masks).tolist()

        is_prepared = program.is_inference and program.batch <= LARGEST_PREPARED_BATCH
        weights = [x.base for x in inputs if is_prepared and not x.per_image]
        *groups, kept = prepare_once(assembler, weights, bases, _STALE)
        starts, self._kept = _packed({x: [0] for x in kept}, {x: x.size for x in kept})
        self._places |= {x: (PREPARED, start, 0, 0) for x, start in starts.items()}
        self._spare: list[Array] = []  # memory with prepared weights. A call borrows one
        schedule = [
            (group is groups[1], _loops(phase, program.batch, program.chunks))
            for group in groups
            for phase in phases(group)
        ]
        self._tables: dict[int, Array] = {}
        self._parts = max((loop.parts for _, loops in schedule for loop in loops), default=1)
        self._own, size = assembler.own, self._place([loops for _, loops in schedule])
        self._places[self._own] = WORKSPACE, size, 0, self._own.size
        size += self._parts * self._own.size + ALIGNMENT
        self._workspace = (size if size < 1 << 20 else max(SHARED, 1 << size.bit_length()),)
        self._code = array.array("q", [len(schedule), PREPARED + 1 + len(inputs) + len(bases)])
        for prepares, loops in schedule:
            body = [number for loop in loops for number in self._encoded(loop)]
            parts = max(x.parts for x in loops)
            self._code.extend([len(loops), parts, 4 + len(body), prepares, *body])
        tables = sum(table.nbytes for table in self._tables.values())
        self.nbytes = 8 * len(self._code) + tables + 4 * self._kept

    def _input(self, program: Program, index: int, given: Array) -> View:
        x = program.inputs[index]
        if given.shape != x.shape or given.dtype not in (x.dtype, FLOAT32):
            raise ValueError(f"expected {x.dtype} {x.shape}, got {given.dtype} {given.shape}")
        is_readable = not any(step % 4 for step in given.strides) and given.dtype == FLOAT32
        if not (is_readable and (x.per_image or given.flags.c_contiguous)):
            self._copied.append(index)
            given = np.empty(x.shape, FLOAT32)
        base = Variable((program.batch, x.size // program.batch), True) if x.per_image else x
        step = len(given) // program.batch * given.strides[0] // 4 if x.per_image else 0
        self._places[base] = PREPARED + 1 + index, 0, step, 0
        return View(x.shape, x.per_image, base=base, array=given)

    def _place(self, schedule: list[list[Loop]]) -> int:
        """Give each inner variable a place in the workspace, and return its size in floats.

        What only one loop uses needs room for one tile in each chunk. Variables that are never
        needed at the same time share their memory.
        """
        users: dict[Variable, dict[Loop, int]] = defaultdict(dict)  # each with its phase
        for number, loops in enumerate(schedule):
            for loop in loops:
                for x in [x for y in loop.instructions for x in y.inputs if x not in self._places]:
                    users[x][loop] = number
        room, scratch = 0, dict[Variable, int]()
        for loop in [x for loops in schedule for x in loops if x.instructions[0].per_image]:
            lives: dict[Variable, list[int]] = defaultdict(list)
            for number, instruction in enumerate(loop.instructions):
                for x in instruction.inputs:
                    if x.per_image and len(users.get(x, ())) == 1:
                        lives[x].append(number)
            starts, size = _packed(lives, {x: loop.tile * image_size(x) for x in lives})
            scratch, room = scratch | starts, max(room, size)
        lives = {x: list(loops.values()) for x, loops in users.items() if x not in scratch}
        copies = {x: self._chunks if isinstance(x, Partial) else 1 for x in lives}
        starts, size = _packed(lives, {x: x.size * copies[x] for x in lives})
        for x, start in starts.items():
            steps = image_size(x) * x.per_image, x.size * isinstance(x, Partial)
            self._places[x] = WORKSPACE, start, *steps
        self._places |= {x: (WORKSPACE, size + start, 0, room) for x, start in scratch.items()}
        return size + room * self._chunks

    def _encoded(self, loop: Loop) -> list[int]:
        body, steps = [], [(x, step) for x in loop.instructions for step in x.steps]
        for instruction, (kernel, operands) in steps:
            body += [len(operands), address_of(kernel)]
            for operand in operands:
                body += self._operand(operand, instruction.per_image)
        return [len(steps), loop.parts, loop.items, loop.tile, 5 + len(body), *body]

    def _operand(self, operand: Any, per_image: bool) -> tuple[int, int, int, int]:
        if isinstance(operand, Each):
            return machine.COUNT, operand.total, operand.step, 0
        x, offset, step, part_step = operand if isinstance(operand, At) else At(operand)
        if x is None or isinstance(x, int):
            return NOWHERE, x or 0, step, 0
        if isinstance(x, Variable):
            slot, start, *steps = self._places[x]
            step, part_step = steps if per_image or x is self._own else (step, part_step)
            return slot, 4 * (start + offset), 4 * step, 4 * part_step
        dtype = np.float32 if x.dtype.kind == "f" else np.int64
        table = self._tables.setdefault(id(x), np.ascontiguousarray(x, dtype))
        return NOWHERE, table.ctypes.data + offset * table.itemsize, step * table.itemsize, 0

    def run(self, inputs: Any) -> list[Array]:
        """The outputs, for inputs that lie as `layouts` says."""
        if self._copied:
            inputs = list(inputs)
            for i in self._copied:
                inputs[i] = inputs[i].astype(FLOAT32, order="C")
        try:
            kept, is_stale = self._spare.pop(), False
        except IndexError:
            kept, is_stale = np.empty(self._kept + ALIGNMENT, FLOAT32), True
        memory = [empty(size, FLOAT32) for size in self._sizes]
        arrays = empty(self._workspace, FLOAT32), kept, *inputs, *memory
        slots = array.array("q", [0, 0, is_stale, *map(id, arrays)])
        machine.run(self._code.buffer_info()[0], slots.buffer_info()[0], self._parts)
        self._spare.append(kept)
        outputs = [
            np.ndarray(shape, FLOAT32, memory[i], *place) if place else memory[i]
            for shape, i, place in self._outputs
        ]
        for i in self._masks:
            outputs[i] = outputs[i].astype(bool)
        return outputs


def _packed(
    lives: dict[Variable, list[int]], sizes: dict[Variable, int]
) -> tuple[dict[Variable, int], int]:
    """Where each variable starts, and the size of all. `lives` has the times of each one's uses."""
    starts: dict[Variable, int] = {}
    live: list[tuple[int, int, int]] = []  # the start, the end, and the last use
    for x in sorted(lives, key=lambda x: lives[x][0]):
        live, start = sorted(taken for taken in live if taken[2] >= lives[x][0]), 0
        for begin, end, _ in live:
            if start + sizes[x] > begin:
                start = max(start, end)
        starts[x] = start
        live.append((start, start + _aligned(sizes[x]), lives[x][-1]))
    return starts, max((starts[x] + _aligned(sizes[x]) for x in starts), default=0)


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT

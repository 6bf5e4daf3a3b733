"""Runs the instructions of a program, on several threads and without returning to Python.

The code is a flat array of integers. Each record starts with the number of those inside it:

    program:      phases, then each phase
    phase:        loops, parts, its length, then each loop
    loop:         instructions, parts, items, items at a time, its length, then each instruction
    instruction:  operands, the kernel's address, then four numbers for each operand

The caller offers each phase's parts on a board. A worker takes one if it is there in time, and the
caller does whatever is left. So a worker that is asleep, or has lost its core, holds nobody up.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import queue
import threading
from typing import Any

from minidl._support.forking import reset_after_fork
from minidl.backend.cpu.threads import MAX_PARTS, available_cores
from minidl.backend.numba.intrinsics import (
    MAX_ARGUMENTS,
    at,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    ints_at,
    on_stack,
)
from minidl.backend.numba.jit import Ints, Kernel, address_of

COUNT = -1  # in place of an operand's slot: it is a number of elements, and no address
PATIENCE = 3000  # times that an idle worker yields before it goes to sleep: about a millisecond

# The board has a cache line for the caller's notes, and then one for each part and its worker.
LINE = 16
PHASE, SLOTS, PARTS, IS_BUSY, IS_CLOSED, RUN_PART, YIELD = range(7)
STATE, IS_AWAKE = range(2)
IDLE, OFFERED, TAKEN = range(3)


def run_part(phase: Ints, slots: Ints, part: int) -> None:
    """Take one part of each loop's items through all its instructions, a few at a time."""
    arguments, loop = on_stack(slots, MAX_ARGUMENTS), at(phase, 3)
    for _ in range(phase[0]):
        parts, items, tile = loop[1], loop[2], loop[3]
        first, stop = items * part // parts, min(items * (part + 1) // parts, items)
        while first < stop:
            count, instruction = min(tile, stop - first), at(loop, 5)
            for _ in range(loop[0]):
                for i in range(instruction[0]):
                    operand = at(instruction, 2 + 4 * i)
                    slot, offset, step, part_step = operand[0], operand[1], operand[2], operand[3]
                    if slot == COUNT:
                        arguments[i] = min(count * step, offset - first * step)
                    else:
                        arguments[i] = slots[slot] + offset + first * step + part * part_step
                call(instruction[1], arguments)
                instruction = at(instruction, 2 + 4 * instruction[0])
            first += count
        loop = at(loop, loop[4])


def lead(board: Ints, code: int, slots: int) -> None:
    """Run a program as its caller."""
    arguments, address = on_stack(board, MAX_ARGUMENTS), code + 8
    for _ in range(ints_at(code)[0]):
        parts = ints_at(address)[1]
        board[PHASE], board[SLOTS] = address, slots
        for part in range(1, parts):
            atomic_store(board, LINE * part + STATE, OFFERED)
        for part in range(parts):
            if part == 0 or compare_and_swap(board, LINE * part + STATE, OFFERED, IDLE):
                arguments[0], arguments[1], arguments[2] = address, slots, part
                call(board[RUN_PART], arguments)
        for part in range(1, parts):
            while atomic_load(board, LINE * part + STATE) != IDLE:
                call(board[YIELD], arguments)
        address += 8 * ints_at(address)[2]


def serve(board: Ints, worker: int) -> None:
    """Take parts as a worker, until there has been none for a while."""
    arguments, idle = on_stack(board, MAX_ARGUMENTS), 0
    while idle < PATIENCE and not atomic_load(board, IS_CLOSED):
        idle = 0 if atomic_load(board, IS_BUSY) else idle + 1
        others = atomic_load(board, PARTS) - 1
        for turn in range(others):  # its own part first, whose images it has in its cache
            part = (worker - 1 + turn) % others + 1
            state = LINE * part + STATE
            if atomic_load(board, state) == OFFERED and compare_and_swap(
                board, state, OFFERED, TAKEN
            ):
                arguments[0], arguments[1], arguments[2] = board[PHASE], board[SLOTS], part
                call(board[RUN_PART], arguments)
                atomic_store(board, state, IDLE)
        call(board[YIELD], arguments)
    atomic_store(board, LINE * worker + IS_AWAKE, 0)


def _native(kernel: Kernel, count: int) -> Any:
    """`kernel` as a function of integers, which Python calls without holding the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(address_of(kernel))


class _Crew:
    """A board and its workers. One caller at a time has the workers."""

    def __init__(self) -> None:
        system = ctypes.CDLL("kernel32") if os.name == "nt" else ctypes.CDLL(None)
        give_way = system.SwitchToThread if os.name == "nt" else system.sched_yield
        self.board = (ctypes.c_int64 * (LINE * MAX_PARTS))()
        self.board[RUN_PART] = address_of(run_part)
        self.board[YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self.address, self.lead = ctypes.addressof(self.board), _native(lead, 3)
        self.lock, self.cores = threading.Lock(), available_cores()
        self.bells: list[queue.SimpleQueue[bool]] = []
        self.threads: list[threading.Thread] = []

    def run(self, code: int, slots: int, parts: int) -> None:
        board = self.board
        try:
            board[IS_BUSY], board[PARTS] = parts > 1, parts
            for worker in range(1, min(parts, self.cores)):
                if not board[LINE * worker + IS_AWAKE]:
                    self._wake(worker)
            self.lead(self.address, code, slots)
        finally:
            board[IS_BUSY] = False

    def _wake(self, worker: int) -> None:
        if worker > len(self.bells):
            bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
            arguments = _native(serve, 2), worker, bell
            thread = threading.Thread(target=self._work, args=arguments, name="minidl", daemon=True)
            thread.start()
            self.threads.append(thread)
            self.bells.append(bell)
        self.bells[worker - 1].put(True)
        self.board[LINE * worker + IS_AWAKE] = 1

    def _work(self, serve: Any, worker: int, bell: queue.SimpleQueue[bool]) -> None:
        while bell.get():
            serve(self.address, worker)

    def close(self) -> None:
        """Python frees the machine code when it exits, so no worker may be in it by then."""
        self.board[IS_CLOSED] = True
        for bell, thread in zip(self.bells, self.threads, strict=False):
            bell.put(False)
            thread.join()


@functools.cache
def _crew() -> _Crew:
    return _Crew()


def run(code: int, slots: int, parts: int) -> None:
    """Run the program at the address `code`, whose phases have at most `parts` parts."""
    crew = _crew()
    if not crew.lock.locked():
        with crew.lock:
            crew.run(code, slots, parts)
    else:  # another thread has the workers. On a board of our own, we do every part ourselves
        alone = _Crew()
        alone.lead(alone.address, code, slots)


@atexit.register
def _close() -> None:
    if _crew.cache_info().currsize:
        _crew().close()


reset_after_fork(_crew.cache_clear)

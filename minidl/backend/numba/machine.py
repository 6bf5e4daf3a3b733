"""Runs the instructions of a program, on several threads and without returning to Python.

The code is a flat array of integers. Each record starts with the number of those inside it:

    program:      phases, slots, then each phase
    phase:        loops, parts, its length, whether it only prepares weights, then each loop
    loop:         instructions, parts, items, items at a time, its length, then each instruction
    instruction:  operands, the kernel's address, then four numbers for each operand

An operand lies at an offset from the address in a slot. The caller gives each array by its `id`.

The main thread puts each phase's parts into a work queue. A worker takes one if it is there in
time, and the main thread does the rest. So a worker that is asleep holds nobody up.
"""

import atexit
import ctypes
import functools
import os
import threading
from typing import Any

from minidl._support.forking import reset_after_fork
from minidl.backend.cpu.threads import MAX_PARTS, Workers, available_cores
from minidl.backend.numba import intrinsics
from minidl.backend.numba.intrinsics import MAX_ARGUMENTS
from minidl.backend.numba.jit import Ints, Kernel, address_of

COUNT = -1  # in place of an operand's slot: it is a number of elements, and no address
NOWHERE, SELF, IS_STALE, WORKSPACE, PREPARED = range(5)  # then come the inputs and the outputs
ALIGNMENT = 16  # floats in a cache line
DATA = object.__basicsize__  # where an array object holds its address, by NumPy's C interface
PATIENCE = 3000  # times that an idle worker yields before it goes to sleep: about a millisecond

# The work queue has a cache line for the main thread, and then one for each part and its worker.
LINE = 16
PHASE, SLOTS, PARTS, IS_BUSY, IS_CLOSED, RUN_PART, YIELD = range(7)
STATE, IS_AWAKE = range(2)
IDLE, OFFERED, TAKEN = range(3)


def run_part(phase: Ints, slots: Ints, part: int) -> None:
    """Take one part of each loop's items through all its instructions, a few at a time."""
    arguments, loop = intrinsics.on_stack(slots, MAX_ARGUMENTS), intrinsics.at(phase, 4)
    for _ in range(phase[0]):
        parts, items, tile = loop[1], loop[2], loop[3]
        first, stop = items * part // parts, min(items * (part + 1) // parts, items)
        while first < stop:
            count, instruction = min(tile, stop - first), intrinsics.at(loop, 5)
            for _ in range(loop[0]):
                for i in range(instruction[0]):
                    operand = intrinsics.at(instruction, 2 + 4 * i)
                    slot, offset, step, part_step = operand[0], operand[1], operand[2], operand[3]
                    if slot == COUNT:
                        arguments[i] = min(count * step, offset - first * step)
                    else:
                        arguments[i] = slots[slot] + offset + first * step + part * part_step
                intrinsics.call(instruction[1], arguments)
                instruction = intrinsics.at(instruction, 2 + 4 * instruction[0])
            first += count
        loop = intrinsics.at(loop, loop[4])


def run_as_main_thread(queue: Ints, code: int, slots: int) -> None:
    """Run a program, and offer its parts to the workers."""
    arguments, address = intrinsics.on_stack(queue, MAX_ARGUMENTS), code + 16
    places = intrinsics.ints_at(slots)
    places[SELF] = slots
    for slot in range(WORKSPACE, intrinsics.ints_at(code)[1]):
        start = intrinsics.ints_at(places[slot] + DATA)[0]
        places[slot] = start + (-start % (4 * ALIGNMENT) if slot <= PREPARED else 0)
    for _ in range(intrinsics.ints_at(code)[0]):
        phase = intrinsics.ints_at(address)
        parts = 0 if phase[3] and not places[IS_STALE] else phase[1]
        queue[PHASE], queue[SLOTS] = address, slots
        for part in range(1, parts):
            intrinsics.atomic_store(queue, LINE * part + STATE, OFFERED)
        for part in range(parts):
            if part == 0 or intrinsics.compare_and_swap(queue, LINE * part + STATE, OFFERED, IDLE):
                arguments[0], arguments[1], arguments[2] = address, slots, part
                intrinsics.call(queue[RUN_PART], arguments)
        for part in range(1, parts):
            while intrinsics.atomic_load(queue, LINE * part + STATE) != IDLE:
                intrinsics.call(queue[YIELD], arguments)
        address += 8 * phase[2]


def run_as_worker(queue: Ints, worker: int) -> None:
    """Take parts as a worker, until there has been none for a while."""
    arguments, idle = intrinsics.on_stack(queue, MAX_ARGUMENTS), 0
    while idle < PATIENCE and not intrinsics.atomic_load(queue, IS_CLOSED):
        idle = 0 if intrinsics.atomic_load(queue, IS_BUSY) else idle + 1
        others = intrinsics.atomic_load(queue, PARTS) - 1
        for turn in range(others):  # its own part first, whose images it has in its cache
            part = (worker - 1 + turn) % others + 1
            state = LINE * part + STATE
            is_offered = intrinsics.atomic_load(queue, state) == OFFERED
            if is_offered and intrinsics.compare_and_swap(queue, state, OFFERED, TAKEN):
                arguments[0], arguments[1], arguments[2] = (queue[PHASE], queue[SLOTS], part)
                intrinsics.call(queue[RUN_PART], arguments)
                intrinsics.atomic_store(queue, state, IDLE)
        intrinsics.call(queue[YIELD], arguments)
    intrinsics.atomic_store(queue, LINE * worker + IS_AWAKE, 0)


@functools.cache
def _native(kernel: Kernel, count: int) -> Any:
    """`kernel` as a function of integers, which Python calls without holding the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(address_of(kernel))


class _ThreadPool:
    """A work queue and its workers. One caller at a time has the workers."""

    def __init__(self) -> None:
        system = ctypes.CDLL("kernel32") if os.name == "nt" else ctypes.CDLL(None)
        give_way = system.SwitchToThread if os.name == "nt" else system.sched_yield
        self.queue = (ctypes.c_int64 * (LINE * MAX_PARTS))()
        self.queue[RUN_PART] = address_of(run_part)
        self.queue[YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self.address = ctypes.addressof(self.queue)
        self.run_program = _native(run_as_main_thread, 3)
        self.lock, self.cores = threading.Lock(), available_cores()
        self.workers = Workers()

    def run(self, code: int, slots: int, parts: int) -> None:
        queue = self.queue
        try:
            queue[IS_BUSY], queue[PARTS] = parts > 1, parts
            for worker in range(1, min(parts, self.cores)):
                if not queue[LINE * worker + IS_AWAKE]:
                    job = functools.partial(_native(run_as_worker, 2), self.address, worker)
                    self.workers.call(job, worker)
                    queue[LINE * worker + IS_AWAKE] = 1
            self.run_program(self.address, code, slots)
        finally:
            queue[IS_BUSY] = False

    def close(self) -> None:
        """Python frees the machine code when it exits, so no worker may be in it by then."""
        self.queue[IS_CLOSED] = True
        self.workers.jobs.put(None)
        for thread in self.workers.threads:
            thread.join()


@functools.cache
def _pool() -> _ThreadPool:
    pool = _ThreadPool()
    atexit.register(pool.close)
    return pool


def run(code: int, slots: int, parts: int) -> None:
    """Run the program at the address `code`, whose phases have at most `parts` parts."""
    pool = _pool()
    if not pool.lock.locked():
        with pool.lock:
            pool.run(code, slots, parts)
    else:  # another thread has the workers. With a queue of our own, we do every part ourselves
        alone = _ThreadPool()
        alone.run_program(alone.address, code, slots)


reset_after_fork(_pool.cache_clear)

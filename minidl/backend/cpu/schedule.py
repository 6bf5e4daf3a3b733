"""When the threads of a program must meet, and how many of them its work repays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.program import Call, Variable

# A call, or one of the instructions that a backend makes of it. It has `inputs` and `outputs`, and
# is `per_image` if each thread runs it on its own chunk of the batch.
Task = TypeVar("Task", bound=Any)


def phases(steps: Sequence[Task]) -> list[list[Task]]:
    """`steps` in groups, between which the threads meet. Within a group none waits for another.

    A thread can take its images through step after step, until one needs something of the whole
    batch, such as BatchNorm's mean. Work on the weights alone goes first, so as not to interrupt.
    """
    phase_of: dict[Task, int] = {}
    writer: dict[Variable, Task] = {}

    def place(step: Task, earliest: int) -> int:
        for x in [x for x in step.inputs if x in writer]:
            is_own = x.per_image or x in step.outputs  # the thread's images, or its running total
            stays_in_thread = is_own and step.per_image and writer[x].per_image
            earliest = max(earliest, phase_of[writer[x]] + (not stays_in_thread))
        phase_of[step] = earliest
        writer.update(dict.fromkeys(step.outputs, step))
        return earliest

    from_batch: set[Variable] = set()
    for step in steps:
        if step.per_image or any(x.per_image or x in from_batch for x in step.inputs):
            from_batch.update(step.outputs)
        else:
            place(step, 0)
    first = current = max(phase_of.values(), default=-1) + 1
    for step in [step for step in steps if step not in phase_of]:
        if step.per_image:
            current = place(step, current)
        else:
            place(step, first)
    numbers = sorted(set(phase_of.values()))
    return [[step for step in steps if phase_of[step] == number] for number in numbers]


def count_chunks(calls: Sequence[Call], overhead: Callable[[Call], int]) -> int:
    """Into how many chunks to cut the batch, if each adds an `overhead` to each call.

    With n chunks the time is `work / n + overhead * n`, which is least at `sqrt(work / overhead)`.
    """
    calls = [call for call in calls if call.per_image]
    elements = sum(x.size for call in calls for x in (*call.inputs, *call.outputs))
    work = sum(call.multiply_adds for call in calls) // 16 + elements // 4  # in cycles, roughly
    best = math.isqrt(work // max(1, sum(map(overhead, calls))))
    return max(1, min(get_num_threads(), best))

"""The threads that the CPU kernels share their work between."""

import contextvars
import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from minidl._support.forking import reset_after_fork
from minidl.core import is_integer

Result = TypeVar("Result")

MAX_PARTS = 256  # into which a program is divided

_chosen: int | None = None


def set_num_threads(count: int) -> None:
    """Let the CPU kernels use `count` threads."""
    global _chosen
    if not is_integer(count) or count < 1:
        raise ValueError(f"set_num_threads: expected an integer of 1 or more, got {count!r}")
    _chosen = int(count)


def get_num_threads() -> int:
    """The threads that the CPU kernels use: by default OMP_NUM_THREADS, or one for each core."""
    return _chosen or _default_count()


@functools.cache
def _default_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    return available_cores()


def available_cores() -> int:
    """The cores on which this process may run. Without threads it can use only one."""
    if not can_start_threads():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def can_start_threads() -> bool:
    """Python in a browser cannot."""
    thread = threading.Thread()
    try:
        thread.start()
    except RuntimeError:
        return False
    thread.join()
    return True


def run_parts(work: Callable[[int], Result], parts: int) -> list[Result]:
    """`[work(0), work(1), ...]`, computed by this thread and the workers at the same time.

    Whoever is free claims the next part, so a busy or slow worker never holds a caller up. Calls
    share nothing but the workers' queue: other threads may call too, and Ctrl-C breaks nothing.
    """
    claims = itertools.count()
    outcomes: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

    def help_out() -> None:
        while (part := next(claims)) < parts:
            try:
                outcomes.put((part, work(part), None))
            except BaseException as error:
                outcomes.put((part, None, error))

    for threads in range(1, min(parts, available_cores())):  # the context has NumPy's errstate
        _workers.call(functools.partial(contextvars.copy_context().run, help_out), threads)
    results = {}
    while (part := next(claims)) < parts:
        results[part] = work(part)
    while len(results) < parts:
        part, results[part], error = outcomes.get()
        if error is not None:
            raise error
    return [results[part] for part in range(parts)]


class Workers:
    """Threads that sleep until there is a job."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []

    def call(self, job: Callable[[], None], threads: int) -> None:
        """Have one of at least so many `threads` do `job`. They start when first needed."""
        while len(self.threads) < threads:
            thread = threading.Thread(target=self._take_jobs, name="minidl", daemon=True)
            thread.start()
            self.threads.append(thread)
        self.jobs.put(job)

    def _take_jobs(self) -> None:
        while job := self.jobs.get():
            job()
        self.jobs.put(None)  # so that the next thread ends too


_workers = Workers()
reset_after_fork(_workers.__init__)  # type: ignore[misc]

"""Keeps BLAS within the number of threads that minidl may use, and to one in each of our own."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from minidl._support.forking import fork_safe, reset_after_fork

_lock = fork_safe(threading.Lock())
_limits: list[int] = []  # one for each `with` block that is running, in any thread
_usual: dict[Any, int] = {}  # the counts that the process-wide libraries had before


@functools.cache
def libraries() -> list[Any]:
    """The BLAS libraries that can be limited. Apple's Accelerate is not among them."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextlib.contextmanager
def limited(count: int) -> Iterator[None]:
    """Let this thread's matrix products use at most `count` threads."""
    own = {library: library.get_num_threads() for library in libraries() if _is_per_thread(library)}
    try:
        with _lock:
            _limits.append(count)
            _limit_the_process()
        for library, usual in own.items():
            library.set_num_threads(min(count, usual))
        yield
    finally:
        for library, usual in own.items():
            library.set_num_threads(usual)
        with _lock:
            if count in _limits:  # it is not after a fork
                _limits.remove(count)
            _limit_the_process()


def _is_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


def _limit_the_process() -> None:
    """The lowest limit holds for all threads, and the last block to end puts the count back."""
    for library in libraries():
        if not _is_per_thread(library):
            now = library.get_num_threads()
            wanted = min([_usual.setdefault(library, now), *_limits])
            if wanted != now:
                library.set_num_threads(wanted)
                # Or threadpoolctl would ignore the other threads from now on.
                getattr(library, "clear_controlling_thread", lambda: None)()
    if not _limits:
        _usual.clear()


def _forget_other_threads() -> None:
    if _limits:
        _limits.clear()
        _limit_the_process()


reset_after_fork(_forget_other_threads)

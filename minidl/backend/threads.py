"""How many threads the CPU kernels use."""

import functools
import os

from minidl.window import is_integer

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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

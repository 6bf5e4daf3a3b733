"""Surviving `os.fork`: a child inherits the locks of other threads, but not the threads."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


def reset_after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in every child process."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def fork_safe(lock: Any) -> Any:
    """Make every fork wait for `lock`, so that the child finds it free and its data whole."""
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


class cached_property(functools.cached_property[Value]):
    """The standard one without its lock, as Python has it from 3.12."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()

"""Watches a learner's code as it runs, for endless loops and for calls of minidl's own answer."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

SECONDS = 5  # for one call on one small input
ANYTHING = ("*",)  # for an exercise that may borrow nothing
_OURS = str(Path(__file__).parents[1]) + os.sep
_CHECKER = str(Path(__file__).parent) + os.sep
_LIBRARIES = _OURS, *(str(Path(x.__file__ or "").parent) for x in (np, contextlib)), "<frozen"


class Stopped(BaseException):
    """Ends a check or the training. It is no Exception, so that no answer catches it by chance."""


@functools.cache
def is_learners(file: str) -> bool:
    """Whether code from this file is the learner's, and not a library's."""
    return not file.startswith(_LIBRARIES) and "site-packages" not in file and file != "<string>"


@contextlib.contextmanager
def watched(borrowed: Collection[str] = ()) -> Iterator[None]:
    """Stop the code inside if it runs too long, or calls a function of ours named in `borrowed`.

    Tracing needs neither threads nor signals, so it also works in a notebook and on Windows.
    """
    deadline = time.monotonic() + SECONDS

    def on_call(frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        is_ours = code.co_filename.startswith(_OURS) and not code.co_filename.startswith(_CHECKER)
        if is_ours and (borrowed is ANYTHING or code.co_name in borrowed):
            raise Stopped(f"This calls minidl's own {code.co_qualname}. Write that part yourself.")
        if not is_learners(code.co_filename):
            return None
        frame.f_trace_opcodes = True  # `while True: pass` never reaches a new line
        return on_step

    def on_step(*_: Any) -> Any:
        if time.monotonic() > deadline:
            raise Stopped(f"It was still running after {SECONDS} seconds. Does a loop never end?")
        return on_step

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)

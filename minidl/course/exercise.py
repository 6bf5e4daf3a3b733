"""What an exercise consists of, and how one answer is judged on one input."""

import contextlib
import copy
import functools
import itertools
import math
import os
import random
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from minidl.core.kernels import Array

Knobs: TypeAlias = Mapping[str, Sequence[Any]]
Settings: TypeAlias = dict[str, Any]  # one value for each knob
Clicks: TypeAlias = tuple[int, ...]  # where each of those values stands in its list

EXHAUSTIVE_CLICKS = 2
RANDOM_TRIES = 300


def smallest(knobs: Knobs, fault: Callable[[Settings], Any]) -> Any:
    """What `fault` returns for the smallest settings where that is not None, or else None."""

    def fault_at(clicks: Clicks) -> Any:
        return fault({name: knobs[name][click] for name, click in zip(knobs, clicks, strict=True)})

    for clicks in _small_then_random([len(values) for values in knobs.values()]):
        if (found := fault_at(clicks)) is not None:
            return _shrink(clicks, found, fault_at)
    return None


def _small_then_random(lengths: Sequence[int]) -> Iterator[Clicks]:
    knobs = range(len(lengths))
    for total in range(EXHAUSTIVE_CLICKS + 1):
        for turned in itertools.combinations_with_replacement(knobs, total):
            clicks = tuple(turned.count(knob) for knob in knobs)
            if all(click < length for click, length in zip(clicks, lengths, strict=True)):
                yield clicks
    chance = random.Random(0)
    for _ in range(RANDOM_TRIES):
        yield tuple(chance.randrange(length) for length in lengths)


def _shrink(clicks: Clicks, found: Any, fault_at: Callable[[Clicks], Any]) -> Any:
    """Turn knobs back for as long as the fault stays."""
    for simpler in _simpler(clicks):
        if (still := fault_at(simpler)) is not None:
            return _shrink(simpler, still, fault_at)
    return found


def _simpler(clicks: Clicks) -> Iterator[Clicks]:
    """One knob turned back by any amount, then two by one click: some only move together."""
    turned = [knob for knob, click in enumerate(clicks) if click]
    for knob in turned:
        for lower in range(clicks[knob]):
            yield (*clicks[:knob], lower, *clicks[knob + 1 :])
    for pair in itertools.combinations(turned, 2):
        yield tuple(click - (knob in pair) for knob, click in enumerate(clicks))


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


Arguments: TypeAlias = dict[str, Any]


class Mistake(Exception):
    """Something is wrong with an answer, and this message says what."""


@dataclass(frozen=True)
class Check:
    """One thing that an answer must get right."""

    title: str
    rule: str  # shown with a wrong result
    knobs: Knobs
    build: Callable[[Settings], Arguments | None]  # None if the settings contradict each other
    expected: Callable[..., Array]  # of the arguments
    actual: Callable[..., Any]  # of the answer and the arguments


@dataclass(frozen=True)
class Exercise:
    """A class or a function to write, the checks on it, and how the network uses it."""

    answer_name: str
    base: type | None  # None for a function
    methods: Sequence[str]
    checks: Sequence[Check]
    parts: Callable[[Any], dict[str, Any]]  # from the answer: what to replace in `training.Parts`
    borrowed: Sequence[str] = ()  # minidl's functions that would do the work for the learner


@dataclass(frozen=True)
class Fault:
    """An input, and what went wrong on it: an exception, or a problem with two arrays to show."""

    arguments: Arguments
    error: Exception | None = None
    problem: str = ""
    expected: Array = None
    actual: Array = None


def judge(check: Check, answer: Any, borrowed: Sequence[str], settings: Settings) -> Fault | None:
    """What is wrong with `answer` on the input that `settings` describe, if anything."""
    arguments = check.build(settings)
    if arguments is None:
        return None
    handed = copies(arguments)
    try:
        with watched(borrowed):
            actual = check.actual(answer, **handed)
    except Exception as error:
        return Fault(arguments, error)

    for name, before in arguments.items():
        if isinstance(before, np.ndarray) and not np.array_equal(before, handed[name]):
            problem = f"It changed its input {name}, which others still need"
            return Fault(arguments, None, problem, before, handed[name])
    if not isinstance(actual, np.ndarray):
        return Fault(arguments, Mistake(f"It returned {kind_of(actual)}, not a NumPy array."))
    expected = np.asarray(check.expected(**arguments))
    problem = _difference(expected, actual)
    return Fault(arguments, None, problem, expected, actual) if problem else None


def copies(arguments: Arguments) -> Arguments:
    """The arguments for an answer to spoil. A copy of an array keeps its order in memory."""
    return {name: copy.copy(value) for name, value in arguments.items()}


def kind_of(value: Any) -> str:
    """How a message names a value of the wrong type."""
    return "None" if value is None else f"an object of type {type(value).__name__}"


def _difference(expected: Array, actual: Array) -> str:
    if actual.shape != expected.shape:
        return "The shape is wrong"
    if actual.dtype != expected.dtype:
        return "The dtype is wrong"
    wrong = np.argwhere(~np.isclose(actual, expected, rtol=1e-4, atol=1e-12))
    if not len(wrong):
        return ""
    return f"The value at {wrong[0].tolist()} is wrong" if expected.ndim else "The value is wrong"


def counting(shape: Sequence[int], dtype: Any, start: int = 1) -> Array:
    """Consecutive whole numbers, so that one can tell where each element of a result came from."""
    return np.arange(start, start + math.prod(shape), dtype=dtype).reshape(shape)

"""What an exercise consists of, and how one answer is judged on one input."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from minidl.backend import Array
from minidl.course.search import Knobs, Settings
from minidl.course.watching import watched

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

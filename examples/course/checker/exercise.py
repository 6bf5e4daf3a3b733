"""What an exercise consists of, and how one answer is judged on one input."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from checker.search import Knobs, Settings
from minidl import nn
from minidl.backend import Array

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
    actual: Callable[..., Any]  # of the learner's class and the arguments


@dataclass(frozen=True)
class Exercise:
    """A class to write, the checks on it, and how the network uses it."""

    class_name: str
    base: type
    methods: Sequence[str]
    checks: Sequence[Check]
    layer: Callable[[type, int], nn.Module] | None = None  # from an Op and the number of channels


@dataclass(frozen=True)
class Fault:
    """An input, and what went wrong on it: an exception, or a problem with two arrays to show."""

    arguments: Arguments
    error: Exception | None = None
    problem: str = ""
    expected: Array = None
    actual: Array = None


def judge(check: Check, answer: type, settings: Settings) -> Fault | None:
    """What is wrong with `answer` on the input that `settings` describe, if anything."""
    arguments = check.build(settings)
    if arguments is None:
        return None
    handed = copies(arguments)
    try:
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
    wrong = np.argwhere(~np.isclose(actual, expected, rtol=1e-4, atol=0))
    if not len(wrong):
        return ""
    return f"The value at {wrong[0].tolist()} is wrong" if expected.ndim else "The value is wrong"


def counting(shape: Sequence[int], dtype: str, start: int = 1) -> Array:
    """Consecutive whole numbers, so that one can tell where each element of a result came from."""
    return np.arange(start, start + math.prod(shape), dtype=dtype).reshape(shape)

"""What an exercise consists of, and the search for the smallest input that an answer gets wrong."""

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
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from minidl.core import Array

Choices: TypeAlias = Mapping[str, Sequence[Any]]  # each setting's values, the simplest first
Indices: TypeAlias = tuple[int, ...]  # which of its values each setting has
Arguments: TypeAlias = dict[str, Any]  # one input, by name

SECONDS = 5  # for one call on one small input
EXHAUSTIVE_STEPS, RANDOM_TRIES = 2, 300
ANYTHING = ("*",)  # for an exercise that may call nothing of minidl's
SIZES, DTYPES = (1, 2, 3), ("float32", "float64")
_OURS = str(Path(__file__).parents[1]) + os.sep
_CHECKER = str(Path(__file__).parent) + os.sep
_LIBRARIES = _OURS, *(str(Path(x.__file__ or "").parent) for x in (np, contextlib)), "<frozen"


class Mistake(Exception):
    """Something is wrong with an answer, and this message says what."""


class Impossible(Exception):
    """There is no such input, as the settings contradict each other, or no such piece to try."""


class Stopped(BaseException):
    """Ends a check or the training. It is no Exception, so that no answer catches it by chance."""


@dataclass(frozen=True)
class Check:
    """One thing that an answer must get right."""

    title: str
    rule: str  # shown with a wrong result
    choices: Choices
    build: Callable[..., Arguments]  # of one value for each setting
    expected: Callable[..., Array]  # of the arguments
    actual: Callable[..., Any]  # of the answer and the arguments
    # By setting: what it means if the answer is right until that setting leaves its first value.
    hints: Mapping[str, str] = field(default_factory=dict)
    is_sum: bool = False  # whether each result is a sum of positive terms
    suspects: Sequence["Check"] = ()  # of the answer's pieces, to find the one that is to blame


@dataclass(frozen=True)
class Exercise:
    """A class or a function to write, the checks on it, and how the network uses it."""

    answer_name: str
    checks: Sequence[Check]
    parts: Callable[[Any], dict[str, Any]]  # from the answer: what to replace in `training.Parts`
    base: type | None = None  # None for a function
    methods: Sequence[str] = ()  # those of a class that the learner writes
    forbidden: Sequence[str] = ()  # minidl's functions that would do the work for the learner


@dataclass(frozen=True)
class Fault:
    """An input, and what went wrong on it: an exception, or a problem with two arrays to show."""

    arguments: Arguments
    error: Exception | None = None
    problem: str = ""
    expected: Array = None
    actual: Array = None
    raised: Collection[str] = ()  # the settings that cannot go back to their first value


# For writing checks


def counting(shape: Sequence[int], dtype: Any = "float64", start: int = 1) -> Array:
    """Consecutive whole numbers, so that one can tell where each element of a result came from."""
    return np.arange(start, start + math.prod(shape), dtype=dtype).reshape(shape)


def scattered(*shape: int) -> Array:
    """Small numbers without a pattern, for where consecutive ones would cancel."""
    return np.round(3 * np.sin(counting(shape) ** 2), 1)


def refusal(result: Any, wanted: str) -> Mistake:
    """The error for a result of the wrong type."""
    kind = "None" if result is None else f"an object of type {type(result).__name__}"
    return Mistake(f"It returned {kind}, not {wanted}.")


def one_of(results: Any, names: Sequence[str], name: str) -> Any:
    """The result called `name`, of an answer that must return one for each of the `names`."""
    if not (isinstance(results, list | tuple) and len(results) == len(names)):
        raise refusal(results, f"the results ({', '.join(names)})")
    return results[names.index(name)]


# The search


def smallest_fault(check: Check, answer: Any, forbidden: Sequence[str]) -> Fault | None:
    """What `answer` gets wrong on the simplest input that shows a fault, or None if none does."""

    @functools.cache
    def fault_at(indices: Indices) -> Fault | None:
        pairs = zip(check.choices.items(), indices, strict=True)
        with contextlib.suppress(Impossible):
            arguments = check.build(**{name: values[index] for (name, values), index in pairs})
            return _judge(check, answer, forbidden, arguments)
        return None

    lengths = [len(values) for values in check.choices.values()]
    indices = next(filter(fault_at, _small_then_random(lengths)), None)
    if indices is None:
        return None
    while simpler := next(filter(fault_at, _simpler(indices)), None):
        indices = simpler
    fault = fault_at(indices)
    return fault and replace(fault, raised=list(itertools.compress(check.choices, indices)))


def _small_then_random(lengths: Sequence[int]) -> Iterator[Indices]:
    settings = range(len(lengths))
    for steps in range(EXHAUSTIVE_STEPS + 1):
        for raised in itertools.combinations_with_replacement(settings, steps):
            indices = tuple(map(raised.count, settings))
            if all(index < length for index, length in zip(indices, lengths, strict=True)):
                yield indices
    chance = random.Random(0)
    for _ in range(RANDOM_TRIES):
        yield tuple(chance.randrange(length) for length in lengths)


def _simpler(indices: Indices) -> Iterator[Indices]:
    """One setting lowered by any amount, then two by one step: some only move together."""
    raised = [setting for setting, index in enumerate(indices) if index]
    for setting in raised:
        for lower in range(indices[setting]):
            yield (*indices[:setting], lower, *indices[setting + 1 :])
    for pair in itertools.combinations(raised, 2):
        yield tuple(index - (setting in pair) for setting, index in enumerate(indices))


# One answer on one input


def _judge(check: Check, answer: Any, forbidden: Sequence[str], inputs: Arguments) -> Fault | None:
    """What is wrong with `answer` on one input, if anything."""
    handed = copy.deepcopy(inputs)  # for the answer to spoil. An array keeps its order in memory
    try:
        with guarded(forbidden), np.errstate(all="ignore"):
            actual = check.actual(answer, **handed)
    except Impossible:
        raise
    except Exception as error:
        return Fault(inputs, error)

    for name, before in inputs.items():
        if isinstance(before, np.ndarray) and not np.array_equal(before, handed[name]):
            problem = f"It changed its input {name}, which others still need"
            return Fault(inputs, None, problem, before, handed[name])
    if not isinstance(actual, np.ndarray):
        return Fault(inputs, refusal(actual, "a NumPy array"))
    expected = np.asarray(check.expected(**inputs))
    problem = _difference(expected, actual)
    return Fault(inputs, None, problem, expected, actual) if problem else None


def _difference(expected: Array, actual: Array) -> str:
    if actual.shape != expected.shape:
        return "The shape is wrong"
    if actual.dtype != expected.dtype:
        return "The dtype is wrong"
    tolerance = 1e-4 * abs(expected).max() + 1e-9  # a small value may be a difference of large ones
    wrong = np.argwhere(~np.isclose(actual, expected, rtol=0, atol=tolerance))
    if not len(wrong):
        return ""
    return f"The value at {wrong[0].tolist()} is wrong" if expected.ndim else "The value is wrong"


@contextlib.contextmanager
def guarded(forbidden: Collection[str] = (), seconds: float | None = None) -> Iterator[None]:
    """Stop the code inside if it runs too long, or calls a function of ours that is `forbidden`.

    Tracing needs neither threads nor signals, so it also works in a notebook and on Windows.
    """
    seconds = seconds or SECONDS
    deadline = time.monotonic() + seconds

    def on_call(frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        is_ours = code.co_filename.startswith(_OURS) and not code.co_filename.startswith(_CHECKER)
        if is_ours and (forbidden is ANYTHING or code.co_name in forbidden):
            raise Stopped(f"This calls minidl's own {code.co_qualname}. Write that part yourself.")
        if not is_learners(code.co_filename):
            return None
        frame.f_trace_opcodes = True  # `while True: pass` never reaches a new line
        return on_step

    def on_step(*_: Any) -> Any:
        if time.monotonic() > deadline:
            raise Stopped(f"It was still running after {seconds} seconds. Does a loop never end?")
        return on_step

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


@functools.cache
def is_learners(file: str) -> bool:
    """Whether code from this file is the learner's, and not a library's."""
    return not file.startswith(_LIBRARIES) and "site-packages" not in file and file != "<string>"

"""Checks one answer, says how it went, and trains a CNN with it once it is right."""

import contextlib
import inspect
import io
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minidl
from minidl.course import engine, kernels, learning, network, ops, report, training
from minidl.course.exercise import (
    Check,
    Exercise,
    Mistake,
    Stopped,
    copies,
    guarded,
    smallest_fault,
)
from minidl.data import Dataset

BY_NAME = {
    "descend": learning.DESCEND,
    "softsign": ops.SOFTSIGN,
    "scale": ops.SCALE,
    "im2col": kernels.IM2COL,
    "col2im": kernels.COL2IM,
    "max_pool": kernels.MAX_POOL,
    "blocked_conv": kernels.BLOCKED_CONV,
    "backpropagate": engine.BACKPROPAGATE,
    "matmul": ops.MATMUL,
    "cross_entropy": ops.CROSS_ENTROPY,
    "kaiming": learning.KAIMING,
    "batch_norm": ops.BATCH_NORM,
    "adam": learning.ADAM,
    "fold": learning.FOLD,
    "network": network.NETWORK,
}
EXERCISES = tuple(BY_NAME)


def check(name: str, answer: Any, *, train: bool = True, data: str | Path = "sample") -> bool:
    """Check an `answer` to the exercise `name`, print how it went, and return whether it is right.

    `name` is one of `EXERCISES`. `answer` is the class or the function that the exercise asks for,
    or the path of a file that defines it. With `train`, a right answer then trains a CNN on
    `data`: "mnist", or any source of `minidl.data.load` with ten classes of 28x28 grey images.
    """
    if name not in EXERCISES:
        raise ValueError(f"check: the exercises are {', '.join(EXERCISES)}, got {name!r}")
    exercise = BY_NAME[name]
    digits = _digits(data) if train else None
    try:
        answer = _accepted(exercise, answer)
        with minidl.use_backend(minidl.Backend()):
            if not all(_passes(exercise, each, answer) for each in exercise.checks):
                return False
        if digits:
            _train(exercise, answer, *digits)
    except (Exception, Stopped, SystemExit) as error:
        print(report.describe_error(error))
        return False
    return True


def _accepted(exercise: Exercise, answer: Any) -> Any:
    """The learner's class or function, if it is of the right kind."""
    name, base, where = exercise.answer_name, exercise.base, "The answer must be"
    if isinstance(answer, str | Path):
        with guarded():
            answer, where = runpy.run_path(str(answer)).get(name), f"{answer} must define"
    if base is None:
        if not inspect.isfunction(answer):
            raise Mistake(f"{where} a function, `def {name}`.")
        return answer
    if not (isinstance(answer, type) and issubclass(answer, base)):
        module = "minidl" if base.__name__ in minidl.__all__ else "minidl.optim"
        parent = "" if base is object else f"({module}.{base.__name__})"
        raise Mistake(f"{where} `class {name}{parent}`.")
    for method in exercise.methods:
        if getattr(answer, method, None) is getattr(base, method, None):
            raise Mistake(f"Not started: {answer.__name__} has no method {method} of its own.")
    return answer


def _passes(exercise: Exercise, check: Check, answer: Any) -> bool:
    """Run one check, and say how it went."""
    try:
        with _silence():
            fault = smallest_fault(check, answer, exercise.forbidden)
    except Stopped:
        print(f"Wrong: {check.title}.")
        raise
    if fault is None:
        print(f"Right: {check.title}.")
    elif isinstance(fault.error, NotImplementedError):
        print(f"Not started: {check.title}. Write your code in place of this line:")
        print(report.locate(fault.error), end="")
    else:
        print(f"Wrong: {check.title}.")
        with contextlib.suppress(Exception):  # once more, for the learner's prints and breakpoints
            check.actual(answer, **copies(fault.arguments))
        print(report.describe_fault(check, fault))
    return fault is None


def _digits(source: str | Path) -> tuple[Dataset, Dataset]:
    train_set, test_set = minidl.data.load(source)
    if train_set.input_shape != (1, 28, 28) or train_set.num_classes > 10:
        raise ValueError(f"check: expected ten classes of 28x28 grey images, got {train_set}")
    return train_set.split(0.1) if test_set is None else (train_set, test_set)


def _train(exercise: Exercise, answer: Any, train_set: Dataset, test_set: Dataset) -> None:
    print(f"Training a CNN on {len(train_set):,} digits with your code...", flush=True)
    with _silence():
        accuracy, steps, calls = training.train(exercise, answer, train_set, test_set)
    for name in exercise.methods or [exercise.answer_name]:
        print(f"Your {name} ran {calls[name]:,} time{'s' * (calls[name] != 1)}.")
    if accuracy is None:
        print(
            f"It is right, but too slow to train with: stopped at step {steps}.\nLoop over the "
            "kernel offsets only, and let slices cover the batch, the channels and the windows."
        )
    else:
        print(f"Accuracy on {len(test_set):,} unseen digits: {accuracy:.1%}")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Pass over the learner's prints and breakpoints, while their code runs hundreds of times."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook

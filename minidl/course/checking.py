"""Checks one answer, says how it went, and trains a CNN with it once it is right."""

import contextlib
import functools
import inspect
import io
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minidl
from minidl.course import engine, kernels, learning, ops, report, search, training
from minidl.course.exercise import Check, Exercise, Mistake, copies, judge
from minidl.course.watching import Stopped, watched

_BY_NAME = {
    "softsign": ops.SOFTSIGN,
    "scale": ops.SCALE,
    "im2col": kernels.IM2COL,
    "col2im": kernels.COL2IM,
    "max_pool": kernels.MAX_POOL,
    "blocked_conv": kernels.BLOCKED_CONV,
    "backpropagate": engine.BACKPROPAGATE,
    "matmul": learning.MATMUL,
    "cross_entropy": learning.CROSS_ENTROPY,
    "kaiming": learning.KAIMING,
    "batch_norm": learning.BATCH_NORM,
    "adam": learning.ADAM,
    "fold": learning.FOLD,
}
EXERCISES = tuple(_BY_NAME)


def check(name: str, answer: Any, *, train: bool = True) -> bool:
    """Check an `answer` to the exercise `name`, print how it went, and return whether it is right.

    `name` is one of `EXERCISES`. `answer` is the class or the function that the exercise asks for,
    or the path of a file that defines it. With `train`, a right answer then trains a CNN.
    """
    if name not in EXERCISES:
        raise ValueError(f"check: the exercises are {', '.join(EXERCISES)}, got {name!r}")
    exercise = _BY_NAME[name]
    try:
        answer = _accepted(exercise, answer)
        with minidl.use_backend(minidl.Backend()):
            if not all(_passes(exercise, each, answer) for each in exercise.checks):
                return False
        if train:
            _train(exercise, answer)
    except (Exception, Stopped, SystemExit) as error:
        print(report.describe_error(error))
        return False
    return True


def _accepted(exercise: Exercise, answer: Any) -> Any:
    """The learner's class or function, if it is of the right kind."""
    name, base, where = exercise.answer_name, exercise.base, "The answer must be"
    if isinstance(answer, str | Path):
        with watched():
            answer, where = runpy.run_path(str(answer)).get(name), f"{answer} must define"
    if base is None:
        if not inspect.isfunction(answer):
            raise Mistake(f"{where} a function, `def {name}`.")
        return answer
    if not (isinstance(answer, type) and issubclass(answer, base)):
        module = "minidl" if base.__name__ in minidl.__all__ else "minidl.optim"
        raise Mistake(f"{where} `class {name}({module}.{base.__name__})`.")
    for method in exercise.methods:
        if getattr(answer, method) is getattr(base, method):
            raise Mistake(f"Not started: {answer.__name__} has no method {method} of its own.")
    return answer


def _passes(exercise: Exercise, check: Check, answer: Any) -> bool:
    """Run one check, and say how it went."""
    try:
        with _silence():
            verdict = functools.partial(judge, check, answer, exercise.borrowed)
            fault = search.smallest(check.knobs, verdict)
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


def _train(exercise: Exercise, answer: Any) -> None:
    train_set, test_set = minidl.data.load("sample")
    assert test_set is not None
    print(f"Training a CNN on {len(train_set):,} digits with your code...", flush=True)
    with _silence():
        accuracy, steps, calls = training.train(exercise, answer, train_set, test_set)
    for method in exercise.methods:
        print(f"Your {method} ran {calls[method]:,} time{'s' * (calls[method] != 1)}.")
    if accuracy is None:
        print(
            f"It is right, but too slow to train with: stopped at step {steps}, after "
            f"{training.PATIENCE} seconds.\nLoop over the kernel offsets only, and let slices "
            "cover the batch, the channels and the windows."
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

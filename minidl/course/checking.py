"""Checks one answer, says how it went, and trains a CNN with it once it is right."""

import contextlib
import copy
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import minidl
from minidl.course import answers, engine, kernels, learning, network, ops, report, training
from minidl.course.exercise import Check, Exercise, Fault, Mistake, Stopped, smallest_fault
from minidl.course.training import Parts, Run
from minidl.data import Dataset
from minidl.training.progress import is_notebook

BY_NAME = {
    "descend": learning.DESCEND,
    "softsign": ops.SOFTSIGN,
    "scale": ops.SCALE,
    "im2col": kernels.IM2COL,
    "receptive_field": learning.RECEPTIVE_FIELD,
    "col2im": kernels.COL2IM,
    "max_pool": kernels.MAX_POOL,
    "backpropagate": engine.BACKPROPAGATE,
    "matmul": ops.MATMUL,
    "cross_entropy": ops.CROSS_ENTROPY,
    "kaiming": learning.KAIMING,
    "batch_norm": ops.BATCH_NORM,
    "adam": learning.ADAM,
    "dropout": learning.DROPOUT,
    "shift": learning.SHIFT,
    "residual": learning.RESIDUAL,
    "network": network.NETWORK,
    "blocked_conv": kernels.BLOCKED_CONV,
    "fold": learning.FOLD,
}
EXERCISES = tuple(BY_NAME)


def check(
    name: str,
    answer: Any,
    *,
    train: bool = True,
    data: str | Path = "sample",
    picture: str | Path | None = None,
) -> bool:
    """Check an `answer` to the exercise `name`, print how it went, and return whether it is right.

    `name` is one of `EXERCISES`. `answer` is the class or the function that the exercise asks for,
    or the path of a file or a notebook that defines it. With `train`, a right answer then trains a
    CNN on `data`: "mnist", or any source of `minidl.data.load` with ten classes of 28x28 grey
    images. A notebook shows what it learnt, and `picture` names an SVG file to draw that in.
    """
    if name not in EXERCISES:
        raise ValueError(f"check: the exercises are {', '.join(EXERCISES)}, got {name!r}")
    if answers.is_running:
        return True  # the answer's own file calls this, and gets its verdict next
    exercise, is_right, where = BY_NAME[name], False, "The answer must be"
    digits = _digits(data) if train else None
    try:
        with minidl.use_backend(minidl.Backend()), contextlib.ExitStack() as stack:
            if isinstance(answer, str | Path):
                source = answers.answer_in(Path(answer), name, exercise.answer_name)
                where, answer = f"{answer} must define", stack.enter_context(source)
            _check_kind(exercise, answer, where)
            passes = all(_passes(exercise, each, answer) for each in exercise.checks)
            is_right = passes and _can_train(exercise, answer)
            if is_right and digits:
                _show(_train(exercise, answer, *digits), picture)
    except (Exception, Stopped, SystemExit) as error:
        print(report.describe_error(error))
    return is_right


def _check_kind(exercise: Exercise, answer: Any, where: str) -> None:
    """Refuse what is not the kind of class or function that the exercise asks for."""
    name, base = exercise.answer_name, exercise.base
    if base is None:
        if not callable(answer) or isinstance(answer, type):
            raise Mistake(f"{where} a function, `def {name}`.")
        return
    if not (isinstance(answer, type) and issubclass(answer, base)):
        module = "minidl" if base.__name__ in minidl.__all__ else "minidl.optim"
        parent = "" if base is object else f"({module}.{base.__name__})"
        raise Mistake(f"{where} `class {name}{parent}`.")
    for method in exercise.methods:
        if getattr(answer, method, None) is getattr(base, method, None):
            raise Mistake(f"Not started: {answer.__name__} has no method {method} of its own.")


def _passes(exercise: Exercise, check: Check, answer: Any) -> bool:
    """Run one check, and say how it went."""
    try:
        with _silence():
            fault = smallest_fault(check, answer, exercise.forbidden)
            for suspect in check.suspects if _is_wrong(fault) else ():
                if _is_wrong(found := smallest_fault(suspect, answer, exercise.forbidden)):
                    check, fault = suspect, found
                    break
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
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            # Once more, for the learner's prints and breakpoints.
            check.actual(answer, **copy.deepcopy(fault.arguments))
        print(report.describe_fault(check, fault))
    return fault is None


def _is_wrong(fault: Fault | None) -> bool:
    return fault is not None and not isinstance(fault.error, NotImplementedError)


def _can_train(exercise: Exercise, answer: Any) -> bool:
    """Try one small step, so that the verdict is the same with the training and without it."""
    parts = replace(Parts(**exercise.parts(answer)), digits=4, epochs=1)
    few = training.sample()[1].subset(slice(4))
    try:
        with _silence():
            Run(parts, few, few)
    except Exception as error:
        print(f"Wrong: a step of training.\n{report.describe_error(error)}")
        return False
    return True


def _digits(source: str | Path) -> tuple[Dataset, Dataset]:
    train_set, test_set = minidl.data.load(source)
    if train_set.input_shape != (1, 28, 28) or train_set.num_classes > 10:
        raise ValueError(f"check: expected ten classes of 28x28 grey images, got {train_set}")
    return train_set.split(0.1) if test_set is None else (train_set, test_set)


def _train(exercise: Exercise, answer: Any, train_set: Dataset, test_set: Dataset) -> list[Run]:
    """The run with the learner's answer, and perhaps one without. Empty if it is slow."""
    calls = dict.fromkeys(exercise.methods or [exercise.answer_name], 0)
    parts = Parts(**exercise.parts(_counted(answer, exercise, calls)))
    digits = len(train_set.subset(slice(parts.digits)))
    print(f"Training a CNN on {digits:,} digits {parts.caption}...", flush=True)
    with _silence():
        runs = [Run(parts, train_set, test_set)]
    for name, count in calls.items():
        if count:  # an answer that only illustrates has not run yet
            print(f"Your {name} ran {count:,} time{'s' * (count != 1)}.")
    if runs[0].accuracy is None:
        print(
            f"It is right, but too slow to train with: stopped at step {runs[0].steps}.\nLoop over "
            "the kernel offsets only, and let slices cover the batch, the channels and the windows."
        )
        return []
    print(f"Accuracy on {len(test_set):,} unseen digits: {runs[0].accuracy:.1%}", flush=True)
    if parts.without and (plain := Run(Parts(**parts.without), train_set, test_set)).accuracy:
        print(f"The same training without your code: {plain.accuracy:.1%}")
        runs.append(plain)
    return runs


def _show(runs: list[Run], path: str | Path | None) -> None:
    """Draw the runs below a notebook's cell, and in the file at `path`."""
    if not (runs and (path or is_notebook())):
        return
    with _silence():
        picture = training.draw(runs)
    if is_notebook():
        importlib.import_module("IPython.display").display(picture)
    if path:
        picture.save(path)
        print(f"Drew what your code did in {path}")


def _counted(answer: Any, exercise: Exercise, calls: dict[str, int]) -> Any:
    """Like `answer`, and counts the calls of the functions that the learner wrote."""

    def counting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **options: Any) -> Any:
            calls[name] += 1
            return function(*args, **options)

        return counted

    if exercise.base is None:
        return counting(exercise.answer_name, answer)
    methods = {name: counting(name, getattr(answer, name)) for name in exercise.methods}
    return type(answer.__name__, (answer,), methods)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Pass over the learner's prints and breakpoints, while their code runs hundreds of times."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook

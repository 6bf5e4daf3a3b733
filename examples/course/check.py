"""Check an exercise of "Inside minidl", and train a CNN with it once it is right."""

import argparse
import contextlib
import functools
import io
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import minidl
from checker import kernels, ops, report, search, training
from checker.exercise import Check, Exercise, Fault, Mistake, copies, judge

EXERCISES = {
    "softsign": ops.SOFTSIGN,
    "scale": ops.SCALE,
    "im2col": kernels.IM2COL,
    "col2im": kernels.COL2IM,
    "max_pool": kernels.MAX_POOL,
    "blocked_conv": kernels.BLOCKED_CONV,
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 for a right answer, 1 for any other."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exercise", choices=EXERCISES, help="in the order of the chapters")
    parser.add_argument("file", nargs="?", type=Path, help="default: exercises/EXERCISE.py")
    parser.add_argument("--no-train", action="store_true", help="stop after the checks")
    options = parser.parse_args(argv)
    exercise = EXERCISES[options.exercise]
    path = options.file or prepared_file(options.exercise)
    if not path.is_file():
        parser.error(f"{path} is not a file")

    try:
        answer = load(exercise, path)
        with minidl.use_backend(minidl.Backend()):
            if not all(passes(check, answer, path) for check in exercise.checks):
                return 1
        if not options.no_train:
            train(exercise, answer)
    except Exception as error:
        print(report.describe_error(error, path))
        return 1
    return 0


def prepared_file(name: str) -> Path:
    """Where an exercise's file is, as a short path if it lies below the current folder."""
    path, here = Path(__file__).resolve().parent / "exercises" / f"{name}.py", Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path


def load(exercise: Exercise, path: Path) -> type:
    """The learner's class."""
    name, base = exercise.class_name, exercise.base
    answer = runpy.run_path(str(path)).get(name)
    if not (isinstance(answer, type) and issubclass(answer, base)):
        raise Mistake(f"{path} must define `class {name}(minidl.{base.__name__})`.")
    for method in exercise.methods:
        if getattr(answer, method) is getattr(base, method):
            raise Mistake(f"Not started: {name} in {path} has no method {method} of its own.")
    return answer


def passes(check: Check, answer: type, path: Path) -> bool:
    """Run one check, and say how it went."""
    with silence():
        fault: Fault | None = search.smallest(check.knobs, functools.partial(judge, check, answer))
    if fault is None:
        print(f"Right: {check.title}.")
    elif isinstance(fault.error, NotImplementedError):
        print(f"Not started: {check.title}. Write your code in place of this line:")
        print(report.locate(fault.error, path), end="")
    else:
        print(f"Wrong: {check.title}.")
        with contextlib.suppress(Exception):  # once more, for the learner's prints and breakpoints
            check.actual(answer, **copies(fault.arguments))
        print(report.describe_fault(check, fault, path))
    return fault is None


def train(exercise: Exercise, answer: type) -> None:
    """Train the CNN with a right answer, and say how it went."""
    train_set, test_set = minidl.data.load("sample")
    assert test_set is not None
    print(f"Training a CNN on {len(train_set):,} digits with your code...", flush=True)
    with silence():
        accuracy, steps, calls = training.train(exercise, answer, train_set, test_set)
    for method in exercise.methods:
        print(f"Your {method} ran {calls[method]:,} times.")
    if accuracy is None:
        print(
            f"It is right, but too slow to train with: stopped at step {steps}, after "
            f"{training.PATIENCE} seconds.\nLoop over the kernel offsets only, and let slices "
            "cover the batch, the channels and the windows."
        )
    else:
        print(f"Accuracy on {len(test_set):,} unseen digits: {accuracy:.1%}")


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Pass over the learner's prints and breakpoints, while their code runs hundreds of times."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook


if __name__ == "__main__":
    sys.exit(main())

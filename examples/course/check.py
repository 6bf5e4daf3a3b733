"""Check an exercise of "Inside minidl", and train a CNN with it once it is right."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from minidl.course import EXERCISES, check


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 for a right answer, 1 for any other."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exercise", choices=EXERCISES, help="in the order of the chapters")
    parser.add_argument("file", nargs="?", type=Path, help="default: exercises/EXERCISE.py")
    parser.add_argument("--no-train", action="store_true", help="stop after the checks")
    parser.add_argument("--data", default="sample", help='to train on: "mnist", or its folder')
    parser.add_argument("--picture", help="the SVG file to draw (default: EXERCISE-trained.svg)")
    options = parser.parse_args(argv)
    path = options.file or prepared_file(options.exercise)
    if not path.is_file():
        parser.error(f"{path} is not a file")
    picture = options.picture or f"{options.exercise}-trained.svg"
    try:
        is_right = check(
            options.exercise, path, train=not options.no_train, data=options.data, picture=picture
        )
    except (OSError, ValueError) as error:  # from reading the data
        parser.error(str(error))
    return 0 if is_right else 1


def prepared_file(name: str) -> Path:
    """Where an exercise's file is, as a short path if it lies below the current folder."""
    path, here = Path(__file__).resolve().parent / "exercises" / f"{name}.py", Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path


if __name__ == "__main__":
    sys.exit(main())

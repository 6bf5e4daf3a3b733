"""Mark the course's exercises, files or notebooks in FOLDER/STUDENT, and write the marks as CSV.

This runs the students' code with your rights, so use a container or a spare account.
"""

import argparse
from pathlib import Path

from minidl._support.files import as_csv, atomic_write, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The folder, the exercises, the time limit and the result's file."""
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="has a folder for each student")
    parser.add_argument("--exercises", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--seconds", type=float, default=60, help="for one answer (default: 60)")
    parser.add_argument("--out", type=Path, default="marks.csv", help="default: marks.csv")


def run(args: argparse.Namespace) -> None:
    """Mark each student's answers."""
    from minidl.course import EXERCISES, marking

    names = list(dict.fromkeys(args.exercises or EXERCISES))
    if unknown := [name for name in names if name not in EXERCISES]:
        raise ValueError(f"there is no exercise {unknown[0]!r}. They are {', '.join(EXERCISES)}")
    if not args.seconds > 0:
        raise ValueError(f"--seconds must be positive, got {args.seconds:g}")
    students = sorted(x for x in args.folder.iterdir() if x.is_dir() and x.name[0] not in "._")
    if not students:
        raise ValueError(f"{args.folder}: expected a folder for each student, as in ada/im2col.py")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    rows: list[list[object]] = [["student", *names, "total", "remarks"]]
    for student in students:
        verdicts = {x: marking.mark_student(x, student, args.seconds) for x in names}
        marks = [int(verdict == "right") for verdict in verdicts.values()]
        remarks = "; ".join(f"{name}: {x}" for name, x in verdicts.items() if x != "right")
        rows.append([printable(student.name), *marks, sum(marks), remarks])
        print(f"{printable(student.name)}: {sum(marks)} of {len(names)}", flush=True)
    with atomic_write(args.out) as file:
        file.write(as_csv(rows).encode("utf-8-sig"))  # the mark tells Excel the encoding
    print(f"Wrote {args.out}")

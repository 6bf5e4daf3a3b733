"""Mark the course's exercises, files or notebooks in FOLDER/STUDENT, and write the marks as CSV.

This runs the students' code with your rights, so use a container or a spare account.
"""

import argparse
from pathlib import Path

from minidl._support.files import as_csv, atomic_write, printable

LISTED = 20  # of a student's files that matched no exercise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The folder, the exercises, the time limit and the result's file."""
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a folder or zip per student")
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
    students: dict[str, list[Path]] = {}
    for path in sorted(x for x in args.folder.iterdir() if x.name[0] not in "._"):
        if path.is_dir() or path.suffix.lower() == ".zip":
            students.setdefault(path.name if path.is_dir() else path.stem, []).append(path)
        else:
            print(f"Not marked, as it is in no student's folder: {printable(path.name)}")
    if not students:
        raise ValueError(f"{args.folder}: expected a folder for each student, as in ada/im2col.py")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    rows: list[list[object]] = [["student", *names, "total", "remarks"]]
    for student, places in students.items():
        verdicts, unmatched = marking.mark_student(names, places, args.seconds)
        marks = [int(verdict == "right") for verdict in verdicts.values()]
        remarks = [f"{name}: {x}" for name, x in verdicts.items() if x != "right"]
        print(f"{printable(student)}: {sum(marks)} of {len(names)}", flush=True)
        if unmatched:
            more = f" and {len(unmatched) - LISTED} more" * (len(unmatched) > LISTED)
            note = f"matched no exercise: {', '.join(unmatched[:LISTED])}{more}"
            print(f"  {printable(note)}")
            remarks += [note] if "missing" in verdicts.values() else []
        rows.append([printable(student), *marks, sum(marks), printable("; ".join(remarks))])
    with atomic_write(args.out) as file:
        file.write(as_csv(rows).encode("utf-8-sig"))  # the mark tells Excel the encoding
    print(f"Wrote {args.out}")

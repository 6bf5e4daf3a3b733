"""Marks submissions. Each answer runs in a process of its own, with a time limit."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from minidl.course.answers import CELL_TITLE as CELL_TITLE  # released programs look here
from minidl.course.answers import code_cells, marks_of
from minidl.course.checking import BY_NAME
from minidl.data.files import size_limit, unpack_zip

# The status is an unusual one, so that an answer that merely exits does not pass.
_RIGHT = 42
_PROGRAM = f"""import sys, minidl.course
sys.exit({_RIGHT} if minidl.course.check(sys.argv[1], sys.argv[2], train=False) else 1)"""


def mark_student(
    names: Sequence[str], places: Sequence[Path], seconds: float
) -> tuple[dict[str, str], list[str]]:
    """The verdict on each exercise, and the files that answer none, from folders and zip archives.

    Beside an untouched file there may be a finished copy, so any of them that is right counts.
    """
    found: dict[str, list[Path]] = {name: [] for name in BY_NAME}
    unmatched, missing = [], "missing"
    with tempfile.TemporaryDirectory() as scratch:
        waiting = [(place, Path(place.name)) for place in places]  # each with the name to list
        for path, label in waiting:
            try:
                waiting += (inside := _inside(path, label, scratch))
                answered = [] if inside else _exercises_in(path)
            except (OSError, ValueError) as error:
                missing = str(error)
                continue
            unmatched += [] if inside or answered else [label.as_posix()]
            for name in answered:
                found[name].append(path)
        return {name: _best(name, found[name], seconds) or missing for name in names}, unmatched


def _inside(path: Path, label: Path, scratch: str) -> list[tuple[Path, Path]]:
    """What a folder or a zip archive holds. Solutions and hidden copies never count."""
    if path.is_file() and path.suffix.lower() == ".zip" and str(label).lower().count(".zip") < 4:
        archive, path = path, Path(tempfile.mkdtemp(dir=scratch))
        unpack_zip(archive, path, size_limit())
    if not path.is_dir() or (label.parent.name and (path.name == "solutions" or path.is_symlink())):
        return []
    hidden = ".", "__MACOSX", "__pycache__"
    return [(x, label / x.name) for x in sorted(path.iterdir()) if not x.name.startswith(hidden)]


def _exercises_in(file: Path) -> list[str]:
    """Those with a cell in a notebook, or in a file's name: `Kaiming.py` and `max-pool (1).py`."""
    if file.suffix.lower() == ".ipynb":
        cells = "\n".join(code_cells(file))
        return [name for name in BY_NAME if marks_of(name, cells)]
    if file.suffix.lower() != ".py":
        return []
    words = {name: rf"(?<![a-z]){name.replace('_', '[-_ ]?')}(?![a-z])" for name in BY_NAME}
    return [name for name in BY_NAME if re.search(words[name], file.stem, re.IGNORECASE)]


def _best(name: str, files: list[Path], seconds: float) -> str:
    """The verdict on the file that got furthest, or "" if there is no file."""
    # A whole checkout has other files of the same name, such as minidl/optim/adam.py.
    likely = [file for file in files if BY_NAME[name].answer_name.encode() in file.read_bytes()]
    verdicts = [mark(name, file, seconds) for file in likely or files[:1]]
    return min(verdicts, key=lambda x: (x != "right", not x.startswith("Wrong")), default="")


def mark(name: str, file: Path, seconds: float) -> str:
    """What is wrong with the answer to the exercise `name` in `file`, or the word "right"."""
    command = [sys.executable, "-B", "-X", "utf8", "-c", _PROGRAM, name, str(file.resolve())]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        try:
            process = subprocess.run(
                command,
                cwd=folder,
                env={**os.environ, "MPLBACKEND": "agg"},  # or `plt.show()` waits at a window
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return f"not done after {seconds:g} seconds"
        output.seek(0)
        lines = output.read(100_000).decode(errors="replace").splitlines()
    if process.returncode == _RIGHT:
        return "right"
    verdicts = [line for line in lines if line.startswith(("Wrong:", "Not started:"))]
    return (verdicts or lines or ["ended without a result"])[-1].split(". ")[0].rstrip(".")[:200]

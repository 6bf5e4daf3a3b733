"""Marks submissions. Each answer runs in a process of its own, with a time limit."""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from minidl.course.answers import CELL_TITLE as CELL_TITLE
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
    with tempfile.TemporaryDirectory() as scratch:
        files = [x for place in places for x in _handed_in(place, Path(place.name), Path(scratch))]
        found: dict[str, list[Path]] = {name: [] for name in BY_NAME}
        unmatched, missing = [], "missing"
        for label, file in files:
            try:
                answered = _exercises_in(file)
            except (OSError, ValueError) as error:
                answered, missing = [], str(error)
            unmatched += [] if answered else [label.as_posix()]
            for name in answered:
                found[name].append(file)
        verdicts = {name: _best(name, found[name], seconds) for name in names}
    return {name: verdict or missing for name, verdict in verdicts.items()}, unmatched


def _handed_in(path: Path, label: Path, scratch: Path) -> Iterator[tuple[Path, Path]]:
    """Each file at `path` with its label, in subfolders and archives too. No hidden copy counts."""
    if path.suffix.lower() == ".zip" and label.as_posix().lower().count(".zip") <= 2:
        with contextlib.suppress(OSError, ValueError):  # a damaged one stays as it is
            unpack_zip(path, folder := Path(tempfile.mkdtemp(dir=scratch)), size_limit())
            path = folder
    if not path.is_dir() or (label.parent.name and (path.name == "solutions" or path.is_symlink())):
        yield label, path
        return
    for inner in sorted(path.iterdir()):
        if not inner.name.startswith((".", "__MACOSX", "__pycache__")):
            yield from _handed_in(inner, label / inner.name, scratch)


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

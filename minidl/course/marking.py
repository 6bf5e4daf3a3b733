"""Marks submissions. Each answer runs in a process of its own, with a time limit."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from minidl.course.checking import BY_NAME

CELL_TITLE = "# Exercise {}. Keep this line, and your whole answer, in this cell."

# The status is an unusual one, so that an answer that merely exits does not pass.
_RIGHT = 42
_PROGRAM = f"""import sys, minidl.course
sys.exit({_RIGHT} if minidl.course.check(sys.argv[1], sys.argv[2], train=False) else 1)"""


def mark_student(name: str, folder: Path, seconds: float) -> str:
    """`mark` for the answer in a student's folder: a file `NAME.py`, or a notebook's cell.

    Beside an untouched file there may be a finished notebook, so any of them that is right counts.
    """
    verdicts = []
    for notebook in _handed_in(folder, "*.ipynb"):
        try:
            cell = _answer_cell(name, notebook)
        except (ValueError, LookupError, TypeError):
            verdicts.append(f"{notebook.name} is no readable notebook")
            continue
        if cell:
            verdicts.append(_mark_cell(name, cell, seconds))
    # A whole checkout has other files of the same name, such as minidl/optim/adam.py.
    definition = re.compile(rf"(class|def) {BY_NAME[name].answer_name}\b".encode())
    files = _handed_in(folder, f"{name}.py")
    files.sort(key=lambda file: not definition.search(file.read_bytes()))
    verdicts += [mark(name, file, seconds) for file in files[:1]]
    return min(verdicts, key=lambda x: (x != "right", not x.startswith("Wrong")), default="missing")


def _handed_in(folder: Path, pattern: str) -> list[Path]:
    """They may lie in subfolders, as after unpacking. Solutions and hidden copies never count."""

    def counts(file: Path) -> bool:
        parts = file.relative_to(folder).parts
        return file.is_file() and not any(x == "solutions" or x.startswith(".") for x in parts)

    return sorted(filter(counts, folder.rglob(pattern)), key=lambda file: (len(file.parts), file))


def _answer_cell(name: str, notebook: Path) -> str:
    """The code of the last cell that has the exercise's title. Empty if there is none."""
    cells = json.loads(notebook.read_bytes())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return next((source for source in reversed(sources) if CELL_TITLE.format(name) in source), "")


def _mark_cell(name: str, code: str, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, f"{name}.py")
        file.write_text(code, "utf-8")
        return mark(name, file, seconds)


def mark(name: str, file: Path, seconds: float) -> str:
    """What is wrong with the answer to the exercise `name` in `file`, or the word "right"."""
    command = [sys.executable, "-X", "utf8", "-c", _PROGRAM, name, str(file.resolve())]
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

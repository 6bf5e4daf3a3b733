"""Takes an answer out of a Python file or a notebook, as the learner's own session would see it."""

import ast
import codeop
import contextlib
import dis
import json
import re
import sys
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import Any

from minidl.course.exercise import Stopped, guarded

CELL_TITLE = "# Exercise {}. Keep this line, and your whole answer, in this cell."
SECONDS = 30  # for the code around an answer, which may import a large library
# IPython's lines: `%matplotlib inline`, `!pip list`, `np.pad?`. What `%time` times is Python.
_MAGIC = re.compile(r"^([ \t]*)(?:%time +(.*)|(?:%%?|!)[a-z].*|get_ipython\(\).*|[\w.]+\?+$)", re.M)

is_running = False  # whether the learner's file runs, in which a call of `check` does nothing


@contextlib.contextmanager
def answer_in(path: Path, exercise: str, name: str) -> Iterator[Any]:
    """What the file calls `name`, or None. Inside the block it can import the files beside it."""
    global is_running
    names: dict[str, Any] = {"__name__": __name__, "__file__": str(path), "display": print}
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        is_running = True
        if path.suffix.lower() == ".ipynb":
            name = _run_notebook(path, exercise, name, names)
        else:
            with guarded(seconds=SECONDS):
                exec(compile(_parsed(decode_source(path.read_bytes()), path), path, "exec"), names)
        is_running = False
        yield names.get(name)
    finally:
        is_running = False
        sys.path.remove(folder)


def code_cells(notebook: Path) -> list[str]:
    """The text of each. Raises a ValueError if the file is no notebook."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{notebook.name} is no readable notebook") from error


def marks_of(exercise: str, cell: str) -> list[str]:
    """For each line that ties a cell to the exercise, the name it checks. A title has none."""
    call = rf"""^[^#\n]*\bcheck\(\s*["']{exercise}["']\s*,\s*(?:answer=)?(\w+)\s*[,)]"""
    return re.findall(f"{re.escape(CELL_TITLE.format(exercise))}|{call}", cell, re.M)


def _run_notebook(path: Path, exercise: str, name: str, names: dict[str, Any]) -> str:
    """Run the exercise's cell and what it needs of the others. Returns the name checked last."""
    cells, title = code_cells(path), CELL_TITLE.format(exercise)
    marks = [(i, mark) for i, cell in enumerate(cells) for mark in marks_of(exercise, cell)]
    last, checked = marks[-1] if marks else (len(cells), "")
    name, statements = checked or name, []
    errors: list[BaseException] = []
    compiler: Any = codeop.Compile()  # it remembers an import from __future__
    # The cells below the check come first: they may supply a name, but replace none.
    for i in sorted(range(len(cells)), key=lambda i: i <= last):
        file = f"{path.name}, cell {i + 1}"
        try:
            for node in _parsed(cells[i], file).body:
                code = compiler(ast.Module([node], []), file, "exec")
                statements.append((i, code, {name} if title in cells[i] else _written(node, code)))
        except SyntaxError as error:
            errors += [error] if marks_of(exercise, cells[i]) else []

    needed = {name, "*", "sys.path"}  # the last two may supply anything
    kept: list[tuple[int, CodeType]] = []
    while (more := [(i, code) for i, code, written in statements if needed & written]) != kept:
        kept = more
        needed.update(*(_read(code) for _, code in kept))

    broken = None  # a cell ends at its first error, unless only this machine lacks a package
    for i, code in kept:
        try:
            if i != broken:
                with guarded(seconds=SECONDS):
                    exec(code, names)
        except (Exception, Stopped) as error:
            errors.append(error)
            broken = broken if isinstance(error, ImportError) else i
    if name not in names and errors:
        raise errors[-1]
    return name


def _parsed(source: str, file: str | Path) -> ast.Module:
    return ast.parse(_MAGIC.sub(lambda line: line[1] + (line[2] or "pass"), source), file)


def _read(code: CodeType) -> Iterator[str]:
    """The global names that some code uses, in its functions and classes too."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _read(step.argval)


def _written(statement: ast.stmt, code: CodeType) -> set[str]:
    """The global names that a statement binds, or whose value it fills, as in `table[i] = x`."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return names
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript):
            fills = getattr(node, "attr", "") in ("append", "extend", "insert", "update")
            names |= {ast.unparse(node.value)} if fills or type(node.ctx) is ast.Store else set()
        elif isinstance(node, ast.alias) and node.name == "*":
            names.add("*")
    return names

"""Which line of the user's code ran an op."""

import contextlib
import inspect
import linecache
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

# contextlib's frame lies between two of ours wherever `no_grad` is a decorator.
_NOT_THE_USERS = (str(Path(__file__).parents[1]) + os.sep, contextlib.__file__)


class Source(NamedTuple):
    """A line of code. `code` is empty where Python keeps no text, as for `python -c`."""

    file: str
    line: int
    code: str

    @property
    def cell(self) -> str:
        """In a notebook the cell's name, as in "In[3]", and otherwise ""."""
        shell = ipython_shell()
        kind_and_name = None if shell is None else shell.compile.format_code_name(self.file)
        return str(kind_and_name[1]) if kind_and_name else ""

    @property
    def place(self) -> str:
        """The file's or the cell's name and the line's number, as in "train.py:12"."""
        return f"{self.cell or Path(self.file).name}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}  {self.code}".rstrip()


def ipython_shell() -> Any:
    """The IPython shell that runs the user's code, or None. This never imports IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def users_line() -> Source:
    """The innermost line that is running outside the minidl package."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Source(file, line, linecache.getline(file, line).strip())

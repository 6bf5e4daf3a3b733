"""Which line of the user's code ran an op."""

import contextlib
import inspect
import linecache
import os
from pathlib import Path
from typing import NamedTuple

# contextlib's frame lies between two of ours wherever `no_grad` is a decorator.
_NOT_THE_USERS = (str(Path(__file__).parents[1]) + os.sep, contextlib.__file__)


class Source(NamedTuple):
    """A line of code. `code` is empty where Python keeps no text, as for `python -c`."""

    file: str
    line: int
    code: str

    @property
    def place(self) -> str:
        """The file's name and the line's number, as in "train.py:12"."""
        return f"{Path(self.file).name}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}  {self.code}".rstrip()


def users_line() -> Source:
    """The innermost line that is running outside the minidl package."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Source(file, line, linecache.getline(file, line).strip())

"""What everything that writes a file needs: atomic writes, safe CSV and printable names."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` when the block ends without an error.

    After a failure, a crash or a power cut, the file that was at `path` is still whole.
    """
    target = Path(os.path.realpath(path))  # write through a link, as open() would
    temporary = target.parent / f".{target.name[:50]}.{os.urandom(6).hex()}.tmp"
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.errno is None:
            raise OSError(f"cannot write {path}: {error}") from error
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut. Windows and some file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """A table as text, in which no spreadsheet will run a cell as a formula."""

    def as_text(cell: object) -> object:
        if not isinstance(cell, str) or re.fullmatch(r"[+-]\d+(\.\d+)?", cell):
            return cell
        return "'" + cell if re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def printable(name: str) -> str:
    """A file's name, with the bytes that are no UTF-8 written out, as in `caf\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")

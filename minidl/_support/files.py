"""What everything that writes a file needs: atomic writes, safe CSV and printable names."""

import csv
import io
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# What a terminal obeys, what ends or reverses a line, and surrogates that stand for no byte.
_CONTROL_CODE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udc7f\udd00-\udfff]"
)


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
        _replace(temporary, target)
    except OSError as error:
        if error.errno is None:
            raise OSError(f"cannot write {path}: {error}") from error
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    _sync_folder(target.parent)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either open, so try for 10 seconds."""
    for _ in range(200):
        try:
            source.replace(target)
            return
        except PermissionError as error:
            refusal = error
            time.sleep(0.05)
    raise PermissionError(refusal.errno, f"{refusal.strerror}. Does another program have it open?")


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut. Windows and some file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """A table as text, with a line for each row, in which a spreadsheet finds no formula to run."""

    def as_text(cell: object) -> object:
        if not isinstance(cell, str) or re.fullmatch(r"[+-]\d+(\.\d+)?", cell):
            return cell
        # In many countries a spreadsheet also starts a cell at a semicolon.
        return re.sub(r'(^|;)(?=[\s"]*[=+\-@])', r"\1'", printable(cell))

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def printable(name: str) -> str:
    """`name` with control codes, and bytes that are no UTF-8, written out, as in `caf\\xe9\\r`."""
    name = _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], name)
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")

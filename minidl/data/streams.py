"""Opens data files, gzipped or not, and holds them to the size limit."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

DEFAULT_MAX_BYTES = 2 * 1024**3
CHUNK_BYTES = 1 << 18
GZIP_MAGIC = b"\x1f\x8b"


def size_limit(max_bytes: int | None = None) -> int:
    """The limit in force: `max_bytes`, else MINIDL_MAX_BYTES, else the default."""
    if max_bytes is None:
        setting = os.environ.get("MINIDL_MAX_BYTES") or str(DEFAULT_MAX_BYTES)
        if not setting.isdecimal():
            raise ValueError(f"MINIDL_MAX_BYTES must be a whole number of bytes, got {setting!r}")
        return int(setting)
    if max_bytes < 0:
        raise ValueError(f"max_bytes must not be negative, got {max_bytes}")
    return max_bytes


def check_size(origin: object, size: int, limit: int) -> None:
    """Refuse `size` bytes if they pass the limit. Call it before allocating them."""
    if size > limit:
        raise ValueError(
            f"{origin}: needs {size:,} bytes, over the size limit of {limit:,}. "
            "If the data is sound, raise the limit with MINIDL_MAX_BYTES or load(max_bytes=...)"
        )


@contextmanager
def open_unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file for reading. Its first bytes, not its name, say whether it is gzipped."""
    with path.open("rb") as file:
        if not file.peek(2).startswith(GZIP_MAGIC):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from error


def unpacked_chunks(path: Path, limit: int) -> Iterator[bytes]:
    """The file's content, piece by piece, up to the size limit."""
    size = 0
    with open_unpacked(path) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            size += len(chunk)
            check_size(path, size, limit)
            yield chunk


def read_head(path: Path, size: int) -> bytes:
    """The first `size` bytes of the file's content."""
    with open_unpacked(path) as stream:
        return stream.read(size)

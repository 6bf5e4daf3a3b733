"""A table's file as text, and as numbered lines."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from minidl.data.streams import open_unpacked, unpacked_chunks

Line = tuple[int, str]  # its number in the file, and its text

SUFFIXES = {".csv", ".tsv", ".txt", ".data", ".tra", ".tes", ".train", ".test"}
CHUNK = 1 << 20  # characters
# Unusual spaces, and the wide digits and commas that an East Asian keyboard types
_LOOKALIKES = re.compile("[\xa0\u2000-\u200a\u202f\u3000\uff01-\uff5e]")


def is_table_file(path: Path) -> bool:
    """Whether a text file in a folder is named like a table."""
    return bool(SUFFIXES & {suffix.lower() for suffix in path.suffixes})


def read_text(path: Path, limit: int) -> str:
    """The content of a file, gzipped or not."""
    from bs4.dammit import UnicodeDammit

    for _ in unpacked_chunks(path, limit):  # a dry run: gzip does not state the size it unpacks to
        pass
    with open_unpacked(path) as stream:
        text = UnicodeDammit(stream.read(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    plain = _LOOKALIKES.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text or "")
    return unicodedata.normalize("NFC", plain)


def lines_of(text: str) -> Iterator[Line]:
    """The lines that hold more than separators. Only a few are in memory at a time."""
    start, number, line_end = 0, 1, re.compile(r"\r\n?|\n|\Z")
    while start < len(text):
        match = line_end.search(text, min(start + CHUNK, len(text)))
        assert match
        lines = text[start : match.end()].splitlines()
        yield from (line for line in enumerate(lines, number) if line[1].strip(' \t,;|"\x1a'))
        start, number = match.end(), number + len(lines)

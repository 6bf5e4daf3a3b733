"""What a layout's reader is given, and what it hands back."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minidl.data.files import Inventory, unpacked_chunks

Shape = tuple[int, int, int]  # (C, H, W)


@dataclass
class Options:
    """The arguments of `load`. Readers add what they decide, and `notes` for the user."""

    limit: int
    shape: Shape | None = None
    layout: str | None = None
    resize: str | None = None
    pixel_range: tuple[float, float] | None = None
    label_column: int | str | None = None
    channel_order: str | None = None
    may_be_lazy: bool = True  # the files of an archive do not last
    notes: list[str] = field(default_factory=list)


class Part(NamedTuple):
    """A training or test part as it is stored. Labels are numbers or text."""

    origin: Path
    images: Any
    labels: Any
    class_names: Sequence[str] | None = None  # for labels that are numbers
    files: Sequence[str] | None = None


class Reading(NamedTuple):
    """One way to read a source: what it would give, in words, and the `files` that it accounts for.

    With a `doubt`, it is used only if it is asked for by its layout's name.
    """

    summary: str
    files: Sequence[Path]
    read: Callable[[], dict[str, Part]]  # under "train", "test" and "validation"
    doubt: str = ""


def words_of(name: str) -> list[str]:
    """`"seg_trainSet (1).CSV"` gives `["seg", "train", "set", "1", "csv"]`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(*names: str) -> str | None:
    """`"train"`, `"test"` or `"validation"`, from the last of `names` that says which."""
    patterns = {"train": r"train(ing)?", "test": r"test(ing)?|t10k", "validation": r"val(id.*)?"}
    for name in reversed(names):
        name = re.sub(r"\.tes$", ".test", re.sub(r"\.tra$", ".train", name))  # as the UCI has them
        for split, pattern in patterns.items():
            if any(re.fullmatch(rf"({pattern})(set|data)?\d*", word) for word in words_of(name)):
                return split
    return None


def one_per_split(inventory: Inventory, files: Sequence[Path], limit: int) -> dict[str, Path]:
    """The file of each split. Copies, packed or not, are common; different files are ambiguous."""
    chosen: dict[str, Path] = {}
    for path in files:
        first = chosen.setdefault(split_of(*inventory.route(path)) or "train", path)
        if first != path and _checksum(first, limit) != _checksum(path, limit):
            raise ValueError(
                f"{inventory.root}: holds more than one data set, such as {first} and {path}. "
                "Give the folder or the training file of the one that you want"
            )
    return chosen


def _checksum(path: Path, limit: int) -> int:
    checksum = 0
    for chunk in unpacked_chunks(path, limit):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def some(names: Sequence[object], most: int = 4) -> str:
    """The first few of `names`, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest

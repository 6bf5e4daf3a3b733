"""What the layouts share: a listing of the files, the parts that names stand for, and a result."""

import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minidl.data.files import kind_of, read_unpacked, size_limit

Shape = tuple[int, int, int]  # (C, H, W)
Range = tuple[float, float]  # of pixel values: (black, white)
Classes = Mapping[Path, str | None]  # each image's
PART_WORDS = {"train": "train(ing)?", "test": "test(ing)?|t10k", "validation": "e?val|valid.*|dev"}


@dataclass
class Options:
    """The arguments of `load`. Readers add what they decide, `notes` and `warnings`."""

    limit: int = field(default_factory=size_limit)
    shape: Shape | None = None
    layout: str | None = None
    resize: str | None = None
    pixel_range: Range | None = None
    label_column: int | str | None = None
    channel_order: str | None = None
    interpolation: str | None = None  # this and the next are as in `read_image`
    crop_fraction: float | None = None
    may_be_lazy: bool = True  # the files of an archive do not last
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # notes that `load` shows too


class Samples(NamedTuple):
    """The samples of one part, as they are stored. Labels are numbers or text."""

    origin: Path
    images: Any
    labels: Any
    class_names: Sequence[str] | None = None  # for labels that are numbers
    files: Sequence[str] | None = None


Parts = dict[str, Samples]  # under "train", "test" and "validation"


class Candidate(NamedTuple):
    """One way to read a source: what it would give, in words, and the `files` that it accounts for.

    With a `doubt`, it is used only if it is asked for by its layout's name.
    """

    summary: str
    files: Sequence[Path]
    read: Callable[[], Parts]
    doubt: str = ""
    labels_from: str = ""  # for the report, unless they are in the files that hold the images
    classes: Mapping[str, Classes] = {}  # for each part, if names give them


class Listing:
    """The `files` under `root`. `listing["image"]` gives those of one kind, as `kind_of` has it."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root, self.files = root, files
        self._kinds = grouped(files, kind_of)

    def __getitem__(self, kind: str) -> list[Path]:
        return self._kinds[kind]

    def folders(self, path: Path) -> tuple[str, ...]:
        """The folders from the root down to a file."""
        return path.parts[len(self.root.parts) : -1]

    def name(self, path: Path) -> str:
        """A file's path from the root, such as `train/cat/1.jpg`."""
        return "/".join([*self.folders(path), path.name])

    def names(self, files: Sequence[Path], most: int = 4) -> str:
        """The names of the first few files, for a message."""
        return first_few(list(map(self.name, files)), most)

    def part(self, path: Path) -> str | None:
        """The part that a file is named for, or else its folders."""
        return part_of(*self.folders(path), path.name)

    def one_per_part(self, files: Sequence[Path], limit: int) -> dict[str, Path]:
        """The file of each part. Copies, packed or not, are common. Other files are an error."""
        parts = grouped(files, lambda path: self.part(path) or "train")
        for paths in parts.values():
            if paths[1:]:
                self.check_one_set(paths, lambda path: zlib.crc32(read_unpacked(path, limit)))
        return {part: paths[0] for part, paths in parts.items()}

    def check_one_set(self, files: Sequence[Path], key: Callable[[Path], Any]) -> None:
        """Refuse files that differ in `key`, which shows that they are of different data sets."""
        if len(sets := [paths[0] for paths in grouped(files, key).values()]) > 1:
            raise ValueError(
                f"{self.root}: holds more than one data set, such as {sets[0]} and {sets[1]}. "
                "Give the folder or the training file of the one that you want"
            )


def grouped(files: Iterable[Path], key: Callable[[Path], Any]) -> dict[Any, list[Path]]:
    """The files under their `key(file)`, in their order."""
    groups = defaultdict(list)
    for path in files:
        groups[key(path)].append(path)
    return groups


def words_of(name: str) -> list[str]:
    """`"seg_trainSet (1).CSV"` gives `["seg", "train", "set", "1", "csv"]`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache(1024)  # it is asked of the same folders for each image
def part_of(*names: str) -> str | None:
    """`"train"`, `"test"` or `"validation"`, from the last of `names` that says which."""
    for name in reversed(names):
        name = re.sub(r"\.tes$", ".test", re.sub(r"\.tra$", ".train", name))  # as the UCI has them
        for part, pattern in PART_WORDS.items():
            if any(re.fullmatch(rf"({pattern})(set|data)?\d*", word) for word in words_of(name)):
                return part
    return None


def first_few(names: Sequence[object], most: int = 4) -> str:
    """The first few of `names`, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest

"""Works out what a file or folder holds, by content, and hands it to the right reader."""

import re
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

from minidl.data.formats.archives import open_zip
from minidl.data.formats.folders import read_folders
from minidl.data.formats.idx import idx_rank, read_idx_pair
from minidl.data.formats.npz import read_npz
from minidl.data.formats.tables import read_table
from minidl.data.parts import Part, Shape, split_of, words_of
from minidl.data.streams import read_head, unpacked_chunks

EXPECTED = "IDX files, an .npz, a CSV of pixels, a folder per class of images, or a .zip of those"
IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
TABLE_SUFFIXES = {".csv", ".tsv", ".txt"}
ROW_OF_NUMBERS = re.compile(rb'(?:[,;|\t ]{1,4}"?\d[\d.eE+-]{0,30}"?){4}')
HEAD_BYTES = 1 << 18  # reaches past the header row of a wide table


def read_parts(path: Path, shape: Shape | None, limit: int) -> dict[str, Part]:
    """What `path` holds, under "train", "test" and "validation"."""
    if path.is_dir():
        return _read_folder(path, shape, limit)
    match kind_of(path):
        case "idx":
            return _read_idx_family(path, limit)
        case "npz":
            return read_npz(path, limit)
        case "zip":
            return _read_zip(path, shape, limit)
        case "text":
            return {"train": read_table(path, shape, limit)}
        case "image":
            raise ValueError(f"{path}: is one image. Give a folder that has a folder per class")
        case "pickle":
            raise ValueError(f"{path}: is a pickle, which is never loaded because it can run code")
        case "empty":
            raise ValueError(f"{path}: the file is empty")
    raise ValueError(f"{path}: is in no known format. Expected {EXPECTED}")


def kind_of(path: Path) -> str:
    """One of idx, npz, zip, image, pickle, empty, text and unknown."""
    head = read_head(path, 512)
    if idx_rank(head):
        return "idx"
    if head.startswith(b"PK\x03\x04"):  # the first member's name starts at byte 30
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "npz" if first_member.endswith(b".npy") else "zip"
    if head.startswith(IMAGE_MAGIC) or path.suffix.lower() in IMAGE_SUFFIXES:
        return "image"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if not head:
        return "empty"
    return "unknown" if re.search(rb"[\x01-\x08]|\0{4}", head) and not _has_bom(head) else "text"


def _has_bom(head: bytes) -> bool:
    return head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))


def files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file that is not hidden. Links are followed, but not in circles."""
    if folder.resolve() in ancestors:
        return []
    files = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            files += files_under(path, ancestors | {folder.resolve()})
        elif path.is_file():
            files.append(path)
    return files


def _read_folder(root: Path, shape: Shape | None, limit: int) -> dict[str, Part]:
    kinds = defaultdict(list)
    for path in files_under(root):
        kinds[kind_of(path)].append(path)
    if kinds["idx"]:
        return _read_idx_files(root, kinds["idx"], limit)

    files = kinds["npz"] or [path for path in kinds["text"] if _is_table(path)]
    named = [path for path in files if split_of(*path.relative_to(root).parts)]
    if kinds["image"] and not kinds["npz"] and not named and len(kinds["image"]) > len(files):
        return read_folders(root, kinds["image"], shape, limit)
    if not files:
        hint = f". To read the archive, give {kinds['zip'][0]}" if kinds["zip"] else ""
        raise ValueError(f"{root}: found no data. Expected {EXPECTED}{hint}")

    chosen = _one_per_split(root, named or files, limit)
    if len(chosen) == 1:
        return read_parts(chosen.popitem()[1], shape, limit)
    return {split: _only_part(path, shape, limit) for split, path in chosen.items()}


def _is_table(path: Path) -> bool:
    """Tells pixels from the notes and sample submissions that lie beside them."""
    if not TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        return False
    return ROW_OF_NUMBERS.search(read_head(path, HEAD_BYTES).replace(b"\0", b"")) is not None


def _only_part(path: Path, shape: Shape | None, limit: int) -> Part:
    part, *others = read_parts(path, shape, limit).values()
    if others:
        raise ValueError(f"{path}: holds several parts, as do the files beside it. Give one file")
    return part


def _one_per_split(root: Path, files: list[Path], limit: int) -> dict[str, Path]:
    """The file of each split. Copies, packed or not, are common; different files are ambiguous."""
    chosen: dict[str, Path] = {}
    for path in files:
        split = split_of(*path.relative_to(root).parts) or "train"
        first = chosen.setdefault(split, path)
        if first != path and _checksum(first, limit) != _checksum(path, limit):
            raise ValueError(
                f"{root}: holds more than one data set, such as {first} and {path}. "
                "Give the folder or the training file of the one that you want"
            )
    return chosen


def _checksum(path: Path, limit: int) -> int:
    checksum = 0
    for chunk in unpacked_chunks(path, limit):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _read_idx_files(root: Path, files: list[Path], limit: int) -> dict[str, Part]:
    label_files = [path for path in files if idx_rank(read_head(path, 4)) == 1]
    images = _one_per_split(root, [path for path in files if path not in label_files], limit)
    labels = _one_per_split(root, label_files, limit)
    for split in sorted(images.keys() ^ labels.keys()):
        found, missing = (images, "labels") if split in images else (labels, "images")
        raise ValueError(f"{found[split]}: found no IDX file with the {missing} that go with it")
    return {split: read_idx_pair(images[split], labels[split], limit) for split in images}


def _read_idx_family(path: Path, limit: int) -> dict[str, Part]:
    """One IDX file, with the files beside it that are named like it."""
    files = [
        other
        for other in sorted(path.parent.iterdir())
        if _family_of(other) == _family_of(path) and other.is_file() and kind_of(other) == "idx"
    ]
    if split_of(path.name) not in (None, "train"):  # the test part was asked for by name
        files = [other for other in files if split_of(other.name) == split_of(path.name)]
    if files == [path] and idx_rank(read_head(path, 4)) > 1:
        return {"train": read_idx_pair(path, None, limit)}
    return _read_idx_files(path.parent, files, limit)


def _family_of(path: Path) -> list[str]:
    """`emnist-digits-test-images-idx3-ubyte (1).gz` gives `["emnist", "digits", "1"]`."""
    generic = r"images?|labels?|idx\d?|ubyte|gz"
    return [w for w in words_of(path.name) if not split_of(w) and not re.fullmatch(generic, w)]


def _read_zip(path: Path, shape: Shape | None, limit: int) -> dict[str, Part]:
    with tempfile.TemporaryDirectory(prefix="minidl-") as folder:
        with open_zip(path, limit) as archive:
            archive.extractall(folder)  # zipfile keeps every member inside the folder
        try:
            parts = _read_folder(Path(folder), shape, limit)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, str(path))) from None
    return {
        split: part._replace(origin=path / part.origin.relative_to(folder))
        for split, part in parts.items()
    }

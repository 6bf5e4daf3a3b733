"""Lists a folder's files, and tells what each is from its first bytes."""

import re
from collections import defaultdict
from pathlib import Path

from minidl.data.streams import read_head

IMAGE_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
    ".avif",
}
# Images too, which must not vanish without a word just because Pillow does not read them
FOREIGN_SUFFIXES = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
_STARTS = {
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]",
    "npy": rb"\x93NUMPY",
    "parquet": rb"PAR1",
    "tar": rb"(?s).{257}ustar",
    "lfs": rb"version https://git-lfs",
    "html": rb"(?i)\s*<(!doctype html|html|head)",
    "image": rb"\x89PNG|\xff\xd8\xff",
}
# For each kind that holds no data, what to tell the user
NOT_DATA = {
    "lfs": "is a Git LFS pointer, and not the file itself. Run `git lfs pull`",
    "html": "is a web page, with no rows of pixels or other data. Its download has failed",
    "pickle": (
        "is a pickle, which is never loaded because it can run code. For CIFAR, take the binary "
        'version, such as cifar-10-binary.tar.gz, or the name "cifar10"'
    ),
    "empty": "the file is empty",
    "foreign": "is an image in a format that Pillow does not read. Convert it to JPEG or PNG",
}


def kind_of(path: Path, by_name: bool = True) -> str:
    """idx, npy, npz, cifar, parquet, tar, zip, image, text, unknown, or a key of NOT_DATA."""
    head, suffix = read_head(path, 512), path.suffix.lower()
    kind = next((kind for kind, start in _STARTS.items() if re.match(start, head)), None)
    if kind == "image" or (by_name and suffix in IMAGE_SUFFIXES):  # which may be damaged
        return "image"
    if kind in (None, "idx") and _is_cifar(path):
        return "cifar"
    if kind is not None:
        return kind
    if head.startswith(b"PK\x03\x04"):  # the first member's name starts at byte 30
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "npz" if first_member.endswith(b".npy") else "zip"
    if suffix in FOREIGN_SUFFIXES:
        return "foreign"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if not head:
        return "empty"
    has_bom = head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    return "unknown" if re.search(rb"[\x01-\x08]|\0{4}", head) and not has_bom else "text"


def _is_cifar(path: Path) -> bool:
    """Its files have no header, so only their names tell."""
    return bool(re.fullmatch(r"(data_batch_\d+|test_batch|train|test)\.bin", path.name))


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


class Inventory:
    """The `files` under `root`. `inventory["image"]` lists those of one kind."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root, self.files = root, files
        self._kinds: dict[str, list[Path]] = defaultdict(list)
        for path in files:
            self._kinds[kind_of(path)].append(path)

    def __getitem__(self, kind: str) -> list[Path]:
        return self._kinds[kind]

    def route(self, path: Path) -> tuple[str, ...]:
        """The names from the root down to `path`, its own included."""
        return path.parts[len(self.root.parts) :]

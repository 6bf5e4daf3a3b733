"""Finds, recognises and unpacks data files, and holds them to the size limit."""

import gzip
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path

DEFAULT_MAX_BYTES = 2 * 1024**3
CHUNK_BYTES = 1 << 18

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".pgm", ".ppm", ".avif"}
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
_CIFAR_NAMES = r"(data_batch_\d+|test_batch|train|test)\.bin"  # its files have no header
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
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        with _naming_damage(path, "gzip data"), gzip.GzipFile(fileobj=file) as unpacked:
            yield unpacked


@contextmanager
def _naming_damage(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError) as error:
        raise ValueError(f"{path}: the {what} is damaged or cut short ({error})") from error


def read_unpacked(path: Path, limit: int) -> bytes:
    """The file's content, if that is within the size limit."""
    with open_unpacked(path) as stream:
        while stream.read(CHUNK_BYTES):  # a dry run: gzip does not state the size it unpacks to
            check_size(path, stream.tell(), limit)
        stream.seek(0)
        return stream.read()


def read_head(path: Path, size: int) -> bytes:
    """The first `size` bytes of the file's content."""
    with open_unpacked(path) as stream:
        return stream.read(size)


def kind_of(path: Path, by_name: bool = True) -> str:
    """idx, npy, npz, cifar, parquet, tar, zip, image, text, unknown, or a key of NOT_DATA."""
    head, suffix = read_head(path, 512), path.suffix.lower()
    kind = next((kind for kind, start in _STARTS.items() if re.match(start, head)), None)
    if kind == "image" or (by_name and suffix in IMAGE_SUFFIXES):  # which may be damaged
        return "image"
    if kind in (None, "idx") and re.fullmatch(_CIFAR_NAMES, path.name):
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


@contextmanager
def open_zip(path: Path, limit: int) -> Iterator[zipfile.ZipFile]:
    """Open an archive. zipfile never unpacks more than the sizes that are checked here."""
    try:
        with _naming_damage(path, "archive"), zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()), limit)
            yield archive
    except RuntimeError as error:  # a password, or an unknown compression method
        raise ValueError(f"{path}: cannot unpack the archive ({error})") from error


def unpack_zip(path: Path, folder: Path, limit: int) -> None:
    """Write the files of a zip archive into `folder`, and nowhere else."""
    with open_zip(path, limit) as archive:
        for member in archive.infolist():
            if not member.flag_bits & 0x800:  # macOS writes UTF-8 without this flag for it
                with suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")  # as some Windows tools write
            archive.extract(member, folder)


def unpack_tar(path: Path, folder: Path, limit: int) -> None:
    """Write the plain files of a tar archive into `folder`, and nowhere else."""
    size = 0
    with _naming_damage(path, "archive"), open_unpacked(path) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for entry in filter(tarfile.TarInfo.isfile, tar):
                check_size(path, size := size + entry.size, limit)
                target = folder.joinpath(*[x for x in Path(entry.name).parts if x.strip("./\\")])
                if folder in target.parents and (content := tar.extractfile(entry)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        shutil.copyfileobj(content, file)
        stream.read(CHUNK_BYTES)  # reaching the end makes gzip check its CRC

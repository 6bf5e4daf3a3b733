"""Opens data files, gzipped or not, and holds them to the size limit."""

import gzip
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def open_zip(path: Path, limit: int) -> Iterator[zipfile.ZipFile]:
    """Open an archive. zipfile never unpacks more than the sizes that are checked here."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()), limit)
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path}: the archive is damaged or cut short ({error})") from error
    except RuntimeError as error:  # a password, or an unknown compression method
        raise ValueError(f"{path}: cannot unpack the archive ({error})") from error


def unpack(path: Path, kind: str, folder: Path, limit: int) -> None:
    """Write the plain files of a "zip" or "tar" archive into `folder`, and nowhere else."""
    if kind == "zip":
        with open_zip(path, limit) as archive:
            for member in archive.infolist():
                member.filename = _name_of(member)
                archive.extract(member, folder)
        return
    size = 0
    try:
        with open_unpacked(path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for entry in filter(tarfile.TarInfo.isfile, tar):
                check_size(path, size := size + entry.size, limit)
                target = folder.joinpath(*[x for x in Path(entry.name).parts if x.strip("./\\")])
                if folder in target.parents and (content := tar.extractfile(entry)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        shutil.copyfileobj(content, file)
    except tarfile.TarError as error:
        raise ValueError(f"{path}: the archive is damaged or cut short ({error})") from error


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without the flag for it, and some Windows tools write backslashes."""
    name = member.filename
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")

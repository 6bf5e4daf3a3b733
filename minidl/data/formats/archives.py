"""Opens zip and tar archives, and .npz files, within the size limit."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minidl.data.streams import check_size, open_unpacked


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

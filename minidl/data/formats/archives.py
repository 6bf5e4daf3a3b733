"""Opens zip archives, which .npz files are too, within the size limit."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minidl.data.streams import check_size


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

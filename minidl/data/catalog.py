"""The data sets that are known by name: their mirrors and checksums, and their download."""

import gzip
import hashlib
import io
import os
import time
import tomllib
import zlib
from pathlib import Path
from typing import NamedTuple

from minidl._support.files import atomic_write
from minidl.data.files import CHUNK_BYTES

TIMEOUT_SECONDS = 20.0  # of silence from a server
PAUSES_SECONDS = (0.0, 0.1, 0.2, 0.4, 0.8, 1.6)  # one before each round over the mirrors
MAX_FILE_BYTES = 192 * 1024**2  # the largest published file, CIFAR-10's, has 170 MB

DIGITS = tuple("0123456789")
FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


class Published(NamedTuple):
    """A data set, by default in MNIST's four files. The SHA-256 sums are in the files' order."""

    class_names: tuple[str, ...]
    mirrors: tuple[str, ...]
    packed_sums: tuple[str, ...]
    unpacked_sums: tuple[str, ...] = ()  # these also admit copies that were compressed again
    files: tuple[str, ...] = FILES


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CATALOG = {
    name: Published(**{key: tuple(values) for key, values in entry.items()})
    for name, entry in _LISTED.items()
}


def cache_folder() -> Path:
    """MINIDL_DATA, or a folder where this system keeps caches."""
    if chosen := os.environ.get("MINIDL_DATA"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("minidl", appauthor=False, opinion=False)


def fetch(name: str) -> list[Path]:
    """The verified files of a data set in the catalogue, downloaded if the cache lacks them.

    Processes can share the cache without a lock: each renames a whole, verified file into place.
    """
    return [_fetch_file(name, index) for index in range(len(CATALOG[name].files))]


def _fetch_file(name: str, index: int) -> Path:
    published = CATALOG[name]
    path = cache_folder() / name / published.files[index]
    sums = {published.packed_sums[index], *published.unpacked_sums[index : index + 1]}
    for cached in (path.with_suffix(""), path):  # some browsers unpack what they download
        if cached.is_file():
            with cached.open("rb") as file:
                if _is_genuine(file.read(MAX_FILE_BYTES), sums):
                    return cached

    mirrors = os.environ.get("MINIDL_MIRROR", "").replace(",", " ").split() or published.mirrors
    urls = [f"{mirror.replace('{name}', name).rstrip('/')}/{path.name}" for mirror in mirrors]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        content = _download(urls, sums)
    except ConnectionError as error:
        damaged = f"{path} does not match its checksum.\n" if path.exists() else ""
        raise ConnectionError(
            f"cannot download {name}:\n{error}\n{damaged}"
            f"To work offline, put these files in {path.parent}:\n  {', '.join(published.files)}\n"
            'Or set MINIDL_MIRROR to a server that has them, or use the data "sample"'
        ) from None
    with atomic_write(path) as target:
        target.write(content)
    return path


def _is_genuine(content: bytes, sums: set[str]) -> bool:
    """Whether `content`, as it is or unpacked, has one of the SHA-256 sums."""
    if hashlib.sha256(content).hexdigest() in sums:
        return True
    digest = hashlib.sha256()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
            while stream.tell() < MAX_FILE_BYTES and (chunk := stream.read(CHUNK_BYTES)):
                digest.update(chunk)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False
    return digest.hexdigest() in sums


def _download(urls: list[str], sums: set[str]) -> bytes:
    """The first genuine answer, or a ConnectionError that lists each mirror's last fault."""
    from http.client import HTTPException

    faults, hopeless = {}, set()
    for pause in PAUSES_SECONDS:
        if remaining := [url for url in urls if url not in hopeless]:
            time.sleep(pause)
        for url in remaining:
            try:
                if _is_genuine(content := _get(url), sums):
                    return content
                faults[url] = "the answer does not match the checksum"
            except (OSError, HTTPException, ValueError) as error:
                cause = getattr(error, "reason", error)
                # Silence is slow to find out, so a mirror gets only one more chance after it.
                if isinstance(cause, TimeoutError) and url in faults:
                    hopeless.add(url)
                faults[url] = str(error)
    raise ConnectionError("\n".join(f"  {url}: {fault}" for url, fault in faults.items()))


def _get(url: str) -> bytes:
    from urllib.request import urlopen

    from tqdm import tqdm

    content = io.BytesIO()
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        size = int(response.headers.get("Content-Length", 0))
        if size > MAX_FILE_BYTES:
            raise ValueError(f"the answer is too large ({size:,} bytes)")
        name = url.rpartition("/")[2]
        with tqdm(desc=name, total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            while content.tell() < MAX_FILE_BYTES and (chunk := response.read(CHUNK_BYTES)):
                bar.update(content.write(chunk))
    return content.getvalue()

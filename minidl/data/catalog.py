"""The data sets that are known by name: their mirrors and checksums, and their download."""

import gzip
import hashlib
import io
import os
import time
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


CATALOG = {
    "mnist": Published(
        class_names=DIGITS,
        mirrors=(
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        packed_sums=(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        unpacked_sums=(
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion": Published(
        class_names=(
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
        mirrors=(
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        packed_sums=(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        unpacked_sums=(
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    "kmnist": Published(
        class_names=("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"),
        mirrors=("http://codh.rois.ac.jp/kmnist/dataset/kmnist/",),
        packed_sums=(
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ),
    ),
    "cifar10": Published(
        class_names=(),  # the archive lists them
        mirrors=("https://www.cs.toronto.edu/~kriz/",),
        packed_sums=("c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
        files=("cifar-10-binary.tar.gz",),
    ),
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

    faults = {}
    hopeless = set()
    for pause in PAUSES_SECONDS:
        remaining = [url for url in urls if url not in hopeless]
        if remaining:
            time.sleep(pause)
        for url in remaining:
            try:
                content = _get(url)
                if _is_genuine(content, sums):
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

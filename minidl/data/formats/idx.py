"""Reads IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the values."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.files import CHUNK_BYTES, Inventory, check_size, kind_of, open_unpacked, read_head
from minidl.data.layout import Options, Part, Reading, one_per_split, split_of, words_of

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_rank(head: bytes) -> int:
    """The number of axes of the IDX file that starts with `head`, or 0 if it is not IDX."""
    is_idx = len(head) >= 4 and head[:2] == b"\0\0" and head[2] in DTYPES and head[3] <= 4
    return head[3] if is_idx else 0


def read_idx(path: Path, limit: int) -> NDArray[Any]:
    """The array in an IDX file, gzipped or not."""
    with open_unpacked(path) as stream:
        magic = stream.read(4)
        rank = idx_rank(magic)
        sizes = stream.read(4 * rank)
        if rank == 0 or len(sizes) < 4 * rank:
            raise ValueError(f"{path}: the IDX header is damaged or cut short")
        shape = struct.unpack(f">{rank}I", sizes)
        dtype = np.dtype(DTYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            raise ValueError(f"{path}: holds no data, its header gives the shape {shape}")
        check_size(f"{path} (shape {shape})", size, limit)

        # In chunks, straight into the result: gzip would make a second copy of one large read.
        content = np.empty(size, np.uint8)
        filled = 0
        while count := stream.readinto(content.data[filled : filled + CHUNK_BYTES]):
            filled += count
        promise = f"the {size:,} bytes that its header gives for the shape {shape}"
        if filled < size:
            raise ValueError(f"{path}: is cut short, it holds {filled:,} of {promise}")
        if stream.read(1):  # reaching the end also makes gzip check its CRC
            raise ValueError(f"{path}: is damaged, it holds more than {promise}")
    return content.view(dtype).reshape(shape)


def find(inventory: Inventory, options: Options) -> Reading | None:
    """A file of images and a file of labels for each part."""
    files, limit = inventory["idx"], options.limit

    def read() -> dict[str, Part]:
        label_files = [path for path in files if idx_rank(read_head(path, 4)) == 1]
        images = one_per_split(inventory, [x for x in files if x not in label_files], limit)
        labels = one_per_split(inventory, label_files, limit)
        if inventory.files == files and len(files) == len(images) == 1:
            return {"train": Part(files[0], read_idx(files[0], limit), None)}
        for split in sorted(images.keys() ^ labels.keys()):
            found, missing = (images, "labels") if split in images else (labels, "images")
            raise ValueError(
                f"{found[split]}: found no IDX file with the {missing} that go with it"
            )
        return {
            split: Part(path, read_idx(path, limit), read_idx(labels[split], limit))
            for split, path in images.items()
        }

    return Reading("the IDX files", files, read) if files else None


def family_of(path: Path) -> list[Path]:
    """One IDX file, with the files beside it that are named like it."""
    files = [
        other
        for other in sorted(path.parent.iterdir())
        if _stem(other) == _stem(path) and other.is_file() and kind_of(other) == "idx"
    ]
    if split_of(path.name) in (None, "train"):
        return files
    return [other for other in files if split_of(other.name) == split_of(path.name)]


def _stem(path: Path) -> list[str]:
    """`emnist-digits-test-images-idx3-ubyte (1).gz` gives `["emnist", "digits", "1"]`."""
    generic = r"images?|labels?|idx\d?|ubyte|gz"
    return [w for w in words_of(path.name) if not split_of(w) and not re.fullmatch(generic, w)]

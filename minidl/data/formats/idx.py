"""Reads IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the values."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.parts import Part
from minidl.data.streams import CHUNK_BYTES, check_size, open_unpacked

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


def read_idx_pair(images: Path, labels: Path | None, limit: int) -> Part:
    """The images of one IDX file with the labels of another."""
    return Part(images, read_idx(images, limit), read_idx(labels, limit) if labels else None)

"""Reads IDX, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the values."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.files import CHUNK_BYTES, check_size, open_unpacked, read_head
from minidl.data.layout import Candidate, Listing, Options, Parts, Samples

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path, limit: int) -> NDArray[Any]:
    """The array in a file, gzipped or not, that starts as IDX does."""
    with open_unpacked(path) as stream:
        *_, type_code, rank = stream.read(4)
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise ValueError(f"{path}: the IDX header is damaged or cut short")
        shape = struct.unpack(f">{rank}I", sizes)
        dtype = np.dtype(DTYPES[type_code])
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


def find(listing: Listing, options: Options) -> Candidate | None:
    """A file of images and a file of labels for each part."""
    files, limit = listing["idx"], options.limit
    label_files = [path for path in files if read_head(path, 4)[3] == 1]

    def read() -> Parts:
        images = listing.one_per_part([x for x in files if x not in label_files], limit)
        labels = listing.one_per_part(label_files, limit)
        if listing.files == files and len(files) == len(images) == 1:
            return {"train": Samples(files[0], read_idx(files[0], limit), None)}
        for part in sorted(images.keys() ^ labels.keys()):
            found, missing = (images, "labels") if part in images else (labels, "images")
            raise ValueError(f"{found[part]}: found no IDX file with the {missing} that go with it")
        return {
            part: Samples(path, read_idx(path, limit), read_idx(labels[part], limit))
            for part, path in images.items()
        }

    origin = listing.names(label_files)
    return Candidate("the IDX files", files, read, labels_from=origin) if files else None

"""Reads CIFAR-10's and CIFAR-100's binary files: for each image its labels, then three planes."""

from pathlib import Path

import numpy as np

from minidl.data.files import check_size
from minidl.data.layout import Candidate, Listing, Options, Parts, Samples, grouped, part_of

PIXELS = 3 * 32 * 32
NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}  # by the number of label bytes


def find(listing: Listing, options: Options) -> Candidate | None:
    """`data_batch_1.bin` to `test_batch.bin`, or for CIFAR-100 `train.bin` and `test.bin`."""
    files = listing["cifar"]
    name_files = [path for path in listing["text"] if path.name in NAME_FILES.values()]

    def read() -> Parts:
        listing.check_one_set(files, lambda path: path.parent)
        check_size(listing.root, sum(path.stat().st_size for path in files), options.limit)
        parts = grouped(files, lambda path: part_of(path.name) or "train")
        return {part: _read_part(paths) for part, paths in parts.items()}

    summary, origin = "CIFAR's binary files", listing.names(files, 6)
    return Candidate(summary, files + name_files, read, "", origin) if files else None


def _read_part(files: list[Path]) -> Samples:
    label_bytes = 1 if "batch" in files[0].name else 2  # CIFAR-100 has a coarse and a fine label
    row_bytes = label_bytes + PIXELS
    for path in files:
        if path.stat().st_size % row_bytes or not path.stat().st_size:
            raise ValueError(f"{path}: is cut short, or does not hold CIFAR's 32x32 images")
    rows = np.concatenate([np.fromfile(x, np.uint8) for x in files]).reshape(-1, row_bytes)
    images = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    name_file = files[0].with_name(NAME_FILES[label_bytes])
    names = name_file.read_text("utf-8-sig").split() if name_file.is_file() else None
    return Samples(files[0], images, rows[:, label_bytes - 1], names)

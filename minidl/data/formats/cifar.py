"""Reads CIFAR-10's and CIFAR-100's binary files: for each image its labels, then three planes."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from minidl.data.files import Inventory, check_size
from minidl.data.layout import Options, Part, Reading

PIXELS = 3 * 32 * 32
NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}  # by the number of label bytes


def find(inventory: Inventory, options: Options) -> Reading | None:
    """`data_batch_1.bin` to `test_batch.bin`, or for CIFAR-100 `train.bin` and `test.bin`."""
    files = inventory["cifar"]
    name_files = [path for path in inventory["text"] if path.name in NAME_FILES.values()]

    def read() -> dict[str, Part]:
        if len({path.parent for path in files}) > 1:
            raise ValueError(f"{inventory.root}: holds more than one data set. Give one's folder")
        check_size(inventory.root, sum(path.stat().st_size for path in files), options.limit)
        splits = defaultdict(list)
        for path in files:
            splits["test" if path.name.startswith("test") else "train"].append(path)
        return {split: _read_part(paths) for split, paths in splits.items()}

    return Reading("CIFAR's binary files", files + name_files, read) if files else None


def _read_part(files: list[Path]) -> Part:
    label_bytes = 1 if "batch" in files[0].name else 2  # CIFAR-100 has a coarse and a fine label
    for path in files:
        if path.stat().st_size % (label_bytes + PIXELS) or not path.stat().st_size:
            raise ValueError(f"{path}: is cut short, or does not hold CIFAR's 32x32 images")
    rows = np.concatenate([np.fromfile(x, np.uint8) for x in files]).reshape(
        -1, label_bytes + PIXELS
    )
    images = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    name_file = files[0].with_name(NAME_FILES[label_bytes])
    names = name_file.read_text("utf-8-sig").split() if name_file.is_file() else None
    return Part(files[0], images, rows[:, label_bytes - 1], names)

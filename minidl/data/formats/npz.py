"""Reads NumPy's .npz archives, as Keras and MedMNIST write them. Nothing is unpickled."""

import math
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.formats.archives import open_zip
from minidl.data.parts import Part, split_of, words_of
from minidl.data.streams import check_size

LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
UNNAMED = {"arr_0": "images", "arr_1": "labels"}  # from np.savez(path, images, labels)


def read_npz(path: Path, limit: int) -> dict[str, Part]:
    """The parts in an archive, under "train", "test" and "validation"."""
    images: dict[str, NDArray[Any]] = {}
    labels: dict[str, NDArray[Any]] = {}
    with open_zip(path, limit) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        for key in keys:
            words = set(words_of(UNNAMED.get(key, key)))
            if not words & (LABEL_WORDS | IMAGE_WORDS) or words & {"name", "names"}:
                continue
            arrays = labels if words & LABEL_WORDS else images
            split = split_of(key) or "train"
            if split in arrays or "arr_2" in keys:
                raise ValueError(f"{path}: cannot tell which of the arrays {keys} to use")
            with archive.open(f"{key}.npy") as member:
                arrays[split] = _read_array(member, f"{path}, array {key}", limit)
    if not images or labels.keys() - images.keys():
        raise ValueError(
            f"{path}: expected the arrays x_train and y_train (and x_test and y_test), "
            f"or images and labels, but found {keys}"
        )
    return {split: Part(path, images[split], labels.get(split)) for split in images}


def _read_array(member: IO[bytes], origin: str, limit: int) -> NDArray[Any]:
    npy = np.lib.format
    try:
        is_first_version = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways
        raise ValueError(f"{origin}: the header is damaged ({error})") from error
    if dtype.hasobject:
        raise ValueError(
            f"{origin}: holds pickled Python objects, which are never loaded because they can "
            "run code. Save it as a plain array of numbers or text"
        )
    check_size(f"{origin} (shape {shape})", math.prod(shape) * dtype.itemsize, limit)
    member.seek(0)
    try:
        return npy.read_array(member, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"{origin}: is damaged or cut short ({error})") from error

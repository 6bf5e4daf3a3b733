"""Reads NumPy's .npy files, and .npz archives as Keras writes them. Nothing is unpickled."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.files import Inventory, check_size, kind_of, open_unpacked, open_zip
from minidl.data.layout import Options, Part, Reading, one_per_split, split_of, words_of

LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
MASK_WORDS = {"mask", "masks"}  # labels too, unless there are others
IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
UNNAMED = {"arr_0": "images", "arr_1": "labels"}  # from np.savez(path, images, labels)


def role_of(key: str) -> str | None:
    """Whether an array of this name holds "images", "labels" or "masks"."""
    words = set(words_of(UNNAMED.get(key, key)))
    if words & MASK_WORDS:
        return "masks"
    if not words & (LABEL_WORDS | IMAGE_WORDS) or words & {"name", "names"}:
        return None
    return "labels" if words & LABEL_WORDS else "images"


def find_archives(inventory: Inventory, options: Options) -> Reading | None:
    """One archive with all the parts, or one for each."""
    files = [
        path for path in inventory["npz"] if "images" in map(role_of, _keys(path, options.limit))
    ]
    named = [path for path in files if split_of(*inventory.route(path))]

    def read() -> dict[str, Part]:
        chosen = one_per_split(inventory, named or files, options.limit)
        found = {split: read_npz(path, options.limit) for split, path in chosen.items()}
        if len(found) == 1:
            return found.popitem()[1]
        for split in [split for split in found if len(found[split]) > 1]:
            raise ValueError(
                f"{chosen[split]}: holds several parts, as do the files beside it. Give one file"
            )
        return {split: parts.popitem()[1] for split, parts in found.items()}

    return Reading("the .npz files", named or files, read) if files else None


def _keys(path: Path, limit: int) -> list[str]:
    with open_zip(path, limit) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_npz(path: Path, limit: int) -> dict[str, Part]:
    """The parts in an archive, under "train", "test" and "validation"."""
    keys = _keys(path, limit)
    with open_zip(path, limit) as archive:

        def read(key: str) -> NDArray[Any]:
            with archive.open(f"{key}.npy") as member:
                return _read_array(member, f"{path}, array {key}", limit)

        return _parts(path, {key: role_of(key) for key in keys}, read)


def find_arrays(inventory: Inventory, options: Options) -> Reading | None:
    """A file for each array, named as in an archive. A lone file always holds images."""
    files = {"/".join(inventory.route(path)): path for path in inventory["npy"]}
    roles = {key: role_of(path.name) for key, path in files.items()}
    if len(inventory.files) == len(files) == 1:
        roles = dict.fromkeys(roles, "images")
    elif "images" not in roles.values():  # as in train.npy beside train_labels.npy
        roles = {key: role or ("images" if split_of(key) else None) for key, role in roles.items()}

    def read(key: str) -> NDArray[Any]:
        with open_unpacked(files[key]) as stream:
            return _read_array(stream, str(files[key]), options.limit)

    if "images" not in roles.values():
        return None
    used = [files[key] for key in files if roles[key]]
    return Reading("the .npy files", used, lambda: _parts(inventory.root, roles, read))


def family_of(path: Path) -> list[Path]:
    """One .npy file, with the files beside it that are named like it."""

    def stem(file: Path) -> list[str]:
        return [word for word in words_of(file.name) if not (role_of(word) or split_of(word))]

    files = [x for x in sorted(path.parent.iterdir()) if stem(x) == stem(path) and x.is_file()]
    if split_of(path.name) not in (None, "train"):
        files = [other for other in files if split_of(other.name) == split_of(path.name)]
    return [other for other in files if kind_of(other) == "npy"]


def _parts(
    origin: Path, roles: dict[str, str | None], read: Callable[[str], NDArray[Any]]
) -> dict[str, Part]:
    keys: dict[str, dict[str, str]] = {"images": {}, "labels": {}, "masks": {}}
    for key, role in roles.items():
        if role and (
            keys[role].setdefault(split_of(key) or "train", key) != key or "arr_2" in roles
        ):
            raise ValueError(f"{origin}: cannot tell which of the arrays {list(roles)} to use")
    images, labels = keys["images"], keys["labels"] or keys["masks"]
    if not images or labels.keys() - images.keys():
        raise ValueError(
            f"{origin}: expected the arrays x_train and y_train (and x_test and y_test), "
            f"or images and labels, but found {list(roles)}"
        )
    return {
        split: Part(origin, read(key), read(labels[split]) if split in labels else None)
        for split, key in images.items()
    }


def _read_array(member: Any, origin: str, limit: int) -> NDArray[Any]:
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

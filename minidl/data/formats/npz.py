"""Reads NumPy's .npy files, and .npz archives as Keras writes them. Nothing is unpickled."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.files import check_size, open_unpacked, open_zip
from minidl.data.layout import Candidate, Listing, Options, Parts, Samples, part_of, words_of

LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
MASK_WORDS = {"mask", "masks"}  # labels too, unless there are others
IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
ROLES = LABEL_WORDS | MASK_WORDS | IMAGE_WORDS
UNNAMED = {"arr_0": "images", "arr_1": "labels"}  # from np.savez(path, images, labels)


def role_of(key: str) -> str | None:
    """Whether an array of this name holds "images", "labels" or "masks"."""
    words = set(words_of(UNNAMED.get(key, key)))
    if words & MASK_WORDS:
        return "masks"
    if not words & (LABEL_WORDS | IMAGE_WORDS) or words & {"name", "names"}:
        return None
    return "labels" if words & LABEL_WORDS else "images"


def find_archives(listing: Listing, options: Options) -> Candidate | None:
    """One archive with all the parts, or one for each."""
    files = [x for x in listing["npz"] if "images" in map(role_of, _keys(x, options.limit))]
    named = [path for path in files if listing.part(path)]

    def read() -> Parts:
        chosen = listing.one_per_part(named or files, options.limit)
        found = {part: read_npz(path, options.limit) for part, path in chosen.items()}
        if len(found) == 1:
            return found.popitem()[1]
        for part in [part for part in found if len(found[part]) > 1]:
            fault = "holds several parts, as do the files beside it"
            raise ValueError(f"{chosen[part]}: {fault}. Give one file")
        return {part: parts.popitem()[1] for part, parts in found.items()}

    return Candidate("the .npz files", named or files, read) if files else None


def _keys(path: Path, limit: int) -> list[str]:
    with open_zip(path, limit) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_npz(path: Path, limit: int) -> Parts:
    """The parts in an archive, under "train", "test" and "validation"."""
    with open_zip(path, limit) as archive:

        def read(key: str) -> NDArray[Any]:
            with archive.open(f"{key}.npy") as member:
                return _read_array(member, f"{path}, array {key}", limit)

        return _parts(path, {key: role_of(key) for key in _keys(path, limit)}, read)


def find_arrays(listing: Listing, options: Options) -> Candidate | None:
    """A file for each array, named as in an archive. A lone file always holds images."""
    files = {listing.name(path): path for path in listing["npy"]}
    roles = {key: role_of(path.name) for key, path in files.items()}
    if len(listing.files) == len(files) == 1:
        roles = dict.fromkeys(roles, "images")
    elif "images" not in roles.values():  # as in train.npy beside train_labels.npy
        roles = {key: role or ("images" if part_of(key) else None) for key, role in roles.items()}

    def read(key: str) -> NDArray[Any]:
        with open_unpacked(files[key]) as stream:
            return _read_array(stream, str(files[key]), options.limit)

    if "images" not in roles.values():
        return None
    used = [files[key] for key in files if roles[key]]
    origin = ", ".join(key for key in files if roles[key] in ("labels", "masks"))
    return Candidate("the .npy files", used, lambda: _parts(listing.root, roles, read), "", origin)


def _parts(origin: Path, roles: dict[str, str | None], read: Callable[[str], Any]) -> Parts:
    keys: dict[str, dict[str, str]] = {"images": {}, "labels": {}, "masks": {}}
    for key, role in roles.items():
        part = part_of(key) or "train"
        if role and (keys[role].setdefault(part, key) != key or "arr_2" in roles):
            raise ValueError(f"{origin}: cannot tell which of the arrays {list(roles)} to use")
    images, labels = keys["images"], keys["labels"] or keys["masks"]
    if not images or labels.keys() - images.keys():
        raise ValueError(
            f"{origin}: expected the arrays x_train and y_train (and x_test and y_test), "
            f"or images and labels, but found {list(roles)}"
        )
    return {
        part: Samples(origin, read(key), read(labels[part]) if part in labels else None)
        for part, key in images.items()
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

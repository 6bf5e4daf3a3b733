"""Brings what any reader found to one form: uint8 images, and classes numbered from 0."""

import math
import re
import string
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl.data.dataset import Dataset

Shape = tuple[int, int, int]  # (C, H, W)

MAX_LABEL = 99_999  # a model has one output per class, so an id taken for a label would be ruinous
_ALPHANUMERIC = string.digits + string.ascii_uppercase
EMNIST_CLASSES = {
    "letters": string.ascii_uppercase,
    "balanced": _ALPHANUMERIC + "abdefghnqrt",
    "bymerge": _ALPHANUMERIC + "abdefghnqrt",
    "byclass": _ALPHANUMERIC + string.ascii_lowercase,
    "digits": string.digits,
    "mnist": string.digits,
}


class Part(NamedTuple):
    """A training or test part as it is stored. Labels are numbers or text."""

    origin: Path
    images: NDArray[Any]
    labels: NDArray[Any] | None


def words_of(name: str) -> list[str]:
    """`"seg_trainSet (1).CSV"` gives `["seg", "train", "set", "1", "csv"]`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(*names: str) -> str | None:
    """`"train"`, `"test"` or `"validation"`, from the last of `names` that says which."""
    patterns = {"train": r"train(ing)?", "test": r"test(ing)?|t10k", "validation": r"val(id.*)?"}
    for name in reversed(names):
        for split, pattern in patterns.items():
            if any(re.fullmatch(rf"({pattern})(set|data)?\d*", word) for word in words_of(name)):
                return split
    return None


def to_datasets(
    train: Part, test: Part | None, shape: Shape | None = None
) -> tuple[Dataset, Dataset | None]:
    """Both parts as Datasets that agree on the image size and the class numbers."""
    names = None
    if train.labels is not None and train.labels.dtype.kind in "US":
        names = sorted(np.unique(train.labels).astype(str).tolist(), key=_natural_order)
    train_set = _to_dataset(train, names, shape)
    if test is None:
        return train_set, None
    test_set = _to_dataset(test, names, shape)
    if test_set.input_shape != train_set.input_shape:
        raise ValueError(
            f"{test.origin}: the test images are {test_set.input_shape} (channels, height, width), "
            f"but the training images in {train.origin} are {train_set.input_shape}"
        )
    return train_set, test_set


def _natural_order(name: str) -> list[Any]:
    """Sorts "class2" before "class10"."""
    pieces = re.split(r"(\d+)", name)
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name]


def _to_dataset(part: Part, names: list[str] | None, shape: Shape | None) -> Dataset:
    images = _as_bytes(part.origin, _as_pictures(part.origin, part.images, shape))
    labels = None if part.labels is None else _as_labels(part.origin, part.labels, names)
    if labels is not None and len(labels) != len(images):
        raise ValueError(f"{part.origin}: has {len(images):,} images but {len(labels):,} labels")

    emnist = re.match(rf"emnist[-_ ]({'|'.join(EMNIST_CLASSES)})", part.origin.name.lower())
    if emnist:  # its images are stored transposed, and its letters count from 1
        images = images.swapaxes(1, 2)
        names = list(EMNIST_CLASSES[emnist[1]])
        if labels is not None:
            labels = labels - (emnist[1] == "letters")
            if labels.min() < 0 or labels.max() >= len(names):
                raise ValueError(f"{part.origin}: the labels do not fit EMNIST {emnist[1]}")
    return Dataset(np.ascontiguousarray(images), labels, names)


def _as_pictures(origin: Path, images: NDArray[Any], shape: Shape | None) -> NDArray[Any]:
    """(N, H, W) or (N, H, W, C), from those, from (N, C, H, W) or from rows of pixels."""
    if images.size == 0 or not 2 <= images.ndim <= 4:
        raise ValueError(f"{origin}: expected images, got an array of shape {images.shape}")
    if images.ndim == 2:
        side = math.isqrt(images.shape[1])
        channels, height, width = shape or (1, side, side)
        if images.shape[1] != channels * height * width:
            raise ValueError(
                f"{origin}: rows of {images.shape[1]} pixels are not "
                f"{f'images of shape {shape}' if shape else 'square images'}. "
                "Give their shape with load(shape=(channels, height, width))"
            )
        images = images.reshape(-1, height, width, channels)
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    return images[..., 0] if images.shape[3:] == (1,) else images


def _as_bytes(origin: Path, images: NDArray[Any]) -> NDArray[Any]:
    """uint8, from numbers in 0 to 255 or from floats in 0 to 1."""
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise ValueError(f"{origin}: pixels must be numbers, got {images.dtype}")
    low, high = images.min(), images.max()
    if not 0 <= low <= high <= 255:
        raise ValueError(
            f"{origin}: pixels must lie in 0 to 255 or in 0 to 1, got {low} to {high}. "
            "To train on other values as they are, pass a float array to Dataset"
        )
    if images.dtype.kind in "bf":
        images = np.rint(images * np.float32(255 if high <= 1 else 1))
    return images.astype(np.uint8)


def _as_labels(origin: Path, labels: NDArray[Any], names: list[str] | None) -> NDArray[Any]:
    """int64 (N,), from class numbers, class names or one-hot rows."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"{origin}: expected one label per image, got the shape {labels.shape}")

    if names is not None or labels.dtype.kind not in "biuf":
        numbers = {name: number for number, name in enumerate(names or [])}
        try:
            return np.array([numbers[name] for name in labels.astype(str).tolist()], np.int64)
        except KeyError as error:
            raise ValueError(f"{origin}: the class {error} is not in the training part") from None

    valid = (labels >= 0) & (labels <= np.int64(MAX_LABEL)) & (labels == np.floor(labels))
    if not valid.all():
        row = int(valid.argmin())
        raise ValueError(
            f"{origin}: the label of image {row + 1} is {labels[row]}, "
            f"not a whole number from 0 to {MAX_LABEL:,}"
        )
    return labels.astype(np.int64)

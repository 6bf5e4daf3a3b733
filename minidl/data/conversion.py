"""Brings what any reader found to one form: uint8 images, and classes numbered from 0."""

import math
import re
import string
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.dataset import Dataset, LazyArray
from minidl.data.layout import Options, Parts, Samples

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


def to_datasets(parts: Parts, options: Options) -> dict[str, Dataset]:
    """The parts as Datasets that agree on size, scale and classes.

    The training part comes first, and then the one that `load` returns with it.
    """
    first, *held_out = (part for part in ("train", "test", "validation") if part in parts)
    held_out.sort(key=lambda part: parts[part].labels is None)  # one that can be scored is first
    train, names = parts[first], parts[first].class_names
    if train.labels is not None and train.labels.dtype.kind in "US":
        names = sorted(set(map(composed, np.unique(train.labels).astype(str))), key=_natural_order)
    scale = _scale([train, *(parts[part] for part in held_out[:1])], options)
    is_class = train.labels is None or _are_classes(train.labels)
    datasets: dict[str, Dataset] = {}
    for part in [first, *held_out]:
        samples, images = parts[part], parts[part].images
        try:
            if isinstance(images, np.ndarray):
                images = _as_bytes(samples, scale, options)
            labels = None if samples.labels is None else _as_labels(samples, names, is_class)
            dataset = _to_dataset(samples, images, labels, names)
            if dataset.input_shape != (shape := datasets.get(first, dataset).input_shape):
                raise ValueError(
                    f"{samples.origin}: the {part} images are {dataset.input_shape} (channels, "
                    f"height, width), but the training images in {train.origin} are {shape}"
                )
            datasets[part] = dataset
        except ValueError as error:
            if part not in held_out[1:]:  # `load` does without a third part
                raise
            options.warnings.append(f"the {part} part is left out. {error}")
    return datasets


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", str(name))


def _natural_order(name: str) -> list[Any]:
    """Sorts "class2" before "class10"."""
    pieces = re.split(r"(\d+)", name)
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name]


def _to_dataset(samples: Samples, images: Any, labels: Any, names: Sequence[str] | None) -> Dataset:
    emnist = re.match(rf"emnist[-_ ]({'|'.join(EMNIST_CLASSES)})", samples.origin.name.lower())
    if emnist and samples.files is None:  # its images are transposed, and its letters count from 1
        images = images.swapaxes(1, 2)
        names = list(EMNIST_CLASSES[emnist[1]])
        if labels is not None:
            labels = labels - (emnist[1] == "letters")
            if labels.min() < 0 or labels.max() >= len(names):
                raise ValueError(f"{samples.origin}: the labels do not fit EMNIST {emnist[1]}")
    images = images if isinstance(images, LazyArray) else np.ascontiguousarray(images)
    return Dataset(images, labels, names, files=samples.files)


def _as_images(samples: Samples, options: Options) -> NDArray[Any]:
    """(N, H, W) or (N, H, W, C), from those, from (N, C, H, W) or from rows of pixels."""
    origin, images, labels = samples.origin, np.asarray(samples.images), samples.labels
    if images.size == 0 or not 2 <= images.ndim <= 4:
        raise ValueError(f"{origin}: expected images, got an array of shape {images.shape}")
    if np.ndim(labels) and len(labels) != len(images):
        fault = f"has {len(images):,} images but {len(labels):,} labels, as their shapes are"
        axes = images.ndim - 1, *range(images.ndim - 1)  # MATLAB counts images along the last
        fix = f". Save images.transpose{axes}" if len(labels) == images.shape[-1] else ""
        raise ValueError(f"{origin}: {fault} {images.shape} and {labels.shape}{fix}")
    if images.ndim == 2:
        side, shape = math.isqrt(images.shape[1]), options.shape
        channels, height, width = shape or (1, side, side)
        if images.shape[1] != channels * height * width:
            raise ValueError(
                f"{origin}: rows of {images.shape[1]} pixels are not "
                f"{f'images of shape {shape}' if shape else 'square images'}. "
                "Give their shape with load(shape=(channels, height, width))"
            )
        side_by_side = images.reshape(-1, height, width, channels)
        planes = images.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        if channels > 1 and options.channel_order is None:
            options.channel_order = _channel_order(planes[:200], side_by_side[:200], options)
        images = planes if options.channel_order == "first" else side_by_side
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    return images[..., 0] if images.shape[3:] == (1,) else images


def _channel_order(planes: NDArray[Any], side_by_side: NDArray[Any], options: Options) -> str:
    """In the right order, neighbouring pixels are alike."""
    first, last = (
        sum(abs(np.diff(x.astype(np.float32), axis=axis)).sum() for axis in (1, 2))
        for x in (planes, side_by_side)
    )
    order = "first" if first < 0.8 * last else "last"
    note = f'the rows are read with channel_order="{order}"'
    options.notes.append(note)
    if 0.8 * last <= first <= 1.25 * last:
        advice = 'If they hold plane after plane, as CIFAR\'s do, pass "first"'
        warnings.warn(f"{note}. {advice}", stacklevel=2)
    return order


def _scale(parts: Sequence[Samples], options: Options) -> tuple[float, float]:
    """Black and white, for all the parts alike. Image files are scaled as they are decoded."""
    stored = [x.images for x in parts if x.files is None and x.images.dtype.kind in "biuf"]
    if not stored:
        return 0, 255
    low, high = min(x.min(initial=0) for x in stored), max(x.max(initial=0) for x in stored)
    is_fraction = high <= 1 and any(x.dtype.kind in "bf" for x in stored)
    usual = (0, 255) if not is_fraction else (-1, 1) if low < 0 else (0, 1)
    black, white = options.pixel_range or usual
    if (black, white) != (0, 255):
        options.notes.append(f"{black:g} is black and {white:g} white")
    return black, white


def _as_bytes(samples: Samples, scale: tuple[float, float], options: Options) -> NDArray[Any]:
    if samples.images.dtype.kind not in "biuf":
        raise ValueError(f"{samples.origin}: pixels must be numbers, got {samples.images.dtype}")
    images, (black, white) = _as_images(samples, options), scale
    low, high = float(images.min()), float(images.max())
    if not black <= low <= high <= white:
        raise ValueError(
            f"{samples.origin}: pixels must lie in 0 to 255, 0 to 1 or -1 to 1, or in the "
            f"pixel_range= (--pixel-range) that you give, got {low:g} to {high:g}"
        )
    if scale == (0, 255) and images.dtype.kind != "f":
        return images.astype(np.uint8, copy=False)
    pixels = np.rint((images - np.float32(black)) * np.float32(255 / (white - black)))
    stored, kept = (len(np.unique(x[:: x.size // 200_000 + 1])) for x in (images, pixels))
    if kept < min(64, stored / 2):  # they fill little of their range, as a quiet signal does
        options.warnings.append(
            f"as 8-bit pixels, {stored:,} different values from {low:.3g} to {high:.3g} are "
            f"rounded to only {kept}. To keep them as floats, use minidl.data.Dataset(x, y)"
        )
    return np.asarray(pixels, np.uint8)


def _are_classes(labels: Any) -> bool:
    """Whether the labels name one class for an image or a pixel, and are no measurements."""
    if labels.dtype.kind not in "biuf" or isinstance(labels, LazyArray):
        return True
    if labels.ndim == 2 and labels.shape[1] > 1:
        return _is_one_hot(labels)
    return labels.dtype.kind != "f" or bool(np.mean(labels % 1 > 0) <= 0.5)


def _is_one_hot(labels: NDArray[Any]) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _as_labels(samples: Samples, names: Sequence[str] | None, is_class: bool) -> Any:
    """int64 `(N,)` or `(N, H, W)` for classes, and otherwise float32 `(N, targets)`."""
    origin, labels = samples.origin, samples.labels
    if isinstance(labels, LazyArray):
        return labels
    if labels.ndim == 0:
        raise ValueError(f"{origin}: expected a label for each image, but there is only one")
    if not is_class:
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            raise ValueError(f"{origin}: the targets must be finite numbers")
        return labels.astype(np.float32).reshape(len(labels), *(labels.shape[1:] or [1]))
    if labels.ndim in (2, 4) and 1 in (labels.shape[1], labels.shape[-1]):
        labels = labels.squeeze(-1 if labels.shape[-1] == 1 else 1)
    elif labels.ndim == 2 and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.ndim not in (1, 3):
        raise ValueError(f"{origin}: expected one label per image, got the shape {labels.shape}")

    if labels.dtype.kind not in "biuf" or (names is not None and samples.class_names is None):
        numbers = {name: number for number, name in enumerate(names or [])}
        texts, places = np.unique(labels.astype(str), return_inverse=True)
        found = np.array([numbers.get(composed(text), -1) for text in texts], np.int64)[places]
        if found.flat[row := int(found.argmin())] < 0:
            where = origin / samples.files[row] if samples.files else origin
            raise ValueError(f"{where}: the class '{labels.flat[row]}' is not in the training part")
        return found

    largest = MAX_LABEL if names is None else len(names) - 1
    valid = (labels >= 0) & (labels <= np.int64(largest)) & (labels == np.floor(labels))
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise ValueError(
            f"{origin}: the label of image {place[0] + 1} is {labels[place]}, "
            f"not a whole number from 0 to {largest:,}"
        )
    return labels.astype(np.int64, copy=False)

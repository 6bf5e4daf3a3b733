"""Joins a list of samples into a batch of Tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.arraylike.promotion import common
from minidl.backend import Array, Backend
from minidl.data.dataset import Dataset
from minidl.tensor import Tensor


def collate(samples: Sequence[Any], backend: Backend, keeps_tuples: bool = False) -> Any:
    """Images and pairs give `(x, y)`. Dicts and longer tuples keep their form."""
    if isinstance(samples[0], Mapping):
        return _join(samples, backend, keeps_tuples, is_target=False)
    rows = [item if _has_label(item) else (item, None) for item in samples]
    if len(set(map(len, rows))) > 1 or len(rows[0]) < 2:
        raise ValueError("DataLoader: a sample is an image, a dict, or a tuple of two or more")
    *inputs, targets = zip(*rows, strict=True)
    joined = [_join(column, backend, keeps_tuples, is_target=False) for column in inputs]
    return *joined, _join(targets, backend, keeps_tuples, is_target=True)


def _join(items: Sequence[Any], backend: Backend, keeps_tuples: bool, is_target: bool) -> Any:
    """A target of uint8 holds labels. Anywhere else, uint8 with rows and columns is an image."""
    first, options = items[0], (backend, keeps_tuples, is_target)
    if len(set(map(_form, items))) > 1:
        raise ValueError("DataLoader: all samples must have the same keys and lengths")
    if isinstance(first, Mapping):
        return {key: _join([item[key] for item in items], *options) for key in first}
    if isinstance(first, tuple) and _has_parts(first, keeps_tuples):
        return tuple(_join(column, *options) for column in zip(*items, strict=True))
    if first is None:
        return None
    array = _stacked(items)
    if array.dtype == np.uint8 and array.ndim > 2 and not is_target:
        return Tensor.wrap(as_input(backend.asarray(Dataset(array).images)))
    return Tensor.wrap(backend.asarray(array if array.dtype.kind == "f" else array.astype("i8")))


def _form(item: Any) -> Any:
    if isinstance(item, Mapping):
        return frozenset(item)
    return len(item) if isinstance(item, tuple) else item is None


def _has_parts(item: tuple[Any, ...], keeps_tuples: bool) -> bool:
    """Whether a tuple holds several things, and is not just one array."""
    if any(isinstance(part, Mapping) for part in item):
        return True
    shapes = {np.shape(part) for part in item}
    return len(shapes) > 1 or (keeps_tuples and any(shapes))


def _has_label(item: Any) -> bool:
    """A tuple is a pair. So is a list of two, unless it is a plain nested list of numbers."""
    if isinstance(item, list) and len(item) == 2:
        image, label = item
        return np.shape(image) != np.shape(label) or getattr(image, "ndim", 0) > 0
    return isinstance(item, tuple)


def _stacked(samples: Sequence[Any]) -> NDArray[Any]:
    try:
        arrays = [Tensor(sample, device="cpu").data for sample in samples]
    except TypeError as error:
        kinds = " or ".join(sorted({type(sample).__name__ for sample in samples}))
        raise TypeError(f"DataLoader: images and labels must hold numbers, got {kinds}") from error
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"DataLoader: samples must have one shape, got {sorted(shapes)}")
    kinds_of_number = list({array.dtype for array in arrays})
    return np.stack(arrays, dtype=common(kinds_of_number, [], force_float=False))


def as_input(images: Array) -> Array:
    """uint8 images as float32 `(N, C, H, W)` from 0 to 1. Floats stay as they are."""
    if images.dtype != np.uint8:
        return images
    pixels = images.astype(np.float32) / 255
    return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)

"""Images and their labels on the host: in memory, or in files that are read when needed."""

import queue
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from minidl.backend.cpu.threads import can_start_threads
from minidl.core import Shape

T = TypeVar("T")


class Dataset:
    """Images with a label for each.

    `images` is uint8 `(N, H, W)` or `(N, H, W, C)`, or a float array `(N, ...)` that is already
    what the model takes. `labels` is `(N,)` class numbers or `(N, H, W)` masks, kept as int64;
    float targets `(N, ...)`; or None. `class_names[i]` names class `i`, and `files[i]` the file of
    image `i`, when the source has names.
    """

    files: tuple[str, ...] | None = None

    def __init__(
        self,
        images: ArrayLike,
        labels: ArrayLike | None = None,
        class_names: Sequence[str] | None = None,
        *,
        files: Sequence[str] | None = None,
    ) -> None:
        self.images = _checked_images(images)
        self.labels = None if labels is None else _checked_labels(labels, len(self.images))
        self.class_names = None if class_names is None else tuple(class_names)
        if files is not None and len(files) != len(self.images):
            raise ValueError(f"Dataset: got {len(self.images)} images but {len(files)} files")
        self.files = None if files is None else tuple(files)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        """One `(image, label)` pair, as stored."""
        return self.images[index], None if self.labels is None else self.labels[index]

    def __repr__(self) -> str:
        labels = "no labels" if self.labels is None else f"{self.labels.dtype} labels"
        return f"Dataset({self.images.dtype} images of shape {self.images.shape}, {labels})"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample as a DataLoader yields it: `(C, H, W)` for uint8 images."""
        if self.images.dtype != np.uint8:
            return self.images.shape[1:]
        height, width, *channels = self.images.shape[1:]
        return (channels[0] if channels else 1, height, width)

    @property
    def num_classes(self) -> int:
        """The number of class names or, without names, the largest label plus one."""
        if self.class_names is not None:
            return len(self.class_names)
        if self.labels is None or self.labels.dtype.kind != "i":
            raise ValueError(f"{self} has no class labels")
        if self.labels.ndim == 3:  # in a mask, 255 marks the pixels to ignore
            return max(int(mask.max(initial=-1, where=mask != 255)) for mask in self.labels) + 1
        return int(self.labels.max(initial=-1)) + 1

    def subset(self, indices: slice | Sequence[int] | NDArray[Any]) -> "Dataset":
        """The samples at `indices`, as a Dataset with the same class names."""
        rows = indices if isinstance(indices, slice) else np.asarray(indices)
        labels = None if self.labels is None else _rows(self.labels, rows)
        files = None if self.files is None else np.array(self.files, object)[rows].tolist()
        return Dataset(_rows(self.images, rows), labels, self.class_names, files=files)

    def split(
        self, fraction: float, seed: int = 0, *, stratify: bool = False
    ) -> tuple["Dataset", "Dataset"]:
        """Hold out a random `fraction` of the samples: `(rest, held_out)`, neither empty.

        With `stratify`, each class gives that fraction, but at least one sample, and keeps at least
        one. So a class of one sample stays in the rest.
        """
        if not 0 < fraction < 1:
            raise ValueError(f"split: the fraction must lie between 0 and 1, got {fraction}")
        if len(self) < 2:
            raise ValueError(f"split: needs at least 2 samples, got {len(self)}")
        groups = rows_by_class("split", self.labels) if stratify else [np.arange(len(self))]
        shuffled, is_held_out = np.random.default_rng(seed).permutation, np.zeros(len(self), bool)
        for rows in groups:
            count = min(max(round(len(rows) * fraction), 1), len(rows) - 1)
            is_held_out[shuffled(rows)[:count]] = True
        if not is_held_out.any():
            raise ValueError("split: cannot stratify, since every class has only one sample")
        return self.subset(np.flatnonzero(~is_held_out)), self.subset(np.flatnonzero(is_held_out))


class LazyArray:
    """The array `(N, ...)` of `decode(file)` for each of `files`. Indexing reads them."""

    def __init__(
        self, files: Sequence[Any], decode: Callable[[Any], Any], shape: Shape, dtype: DTypeLike
    ) -> None:
        self.files, self._decode = list(files), decode
        self._sample_shape, self.dtype = tuple(shape), np.dtype(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *self._sample_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.files)

    def subset(self, rows: Any) -> "LazyArray":
        """Some of the rows, which are still not read."""
        files = [self.files[row] for row in np.arange(len(self))[rows]]
        return LazyArray(files, self._decode, self._sample_shape, self.dtype)

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if isinstance(rows, int | np.integer):
            sample = np.asarray(self._decode(self.files[rows]), self.dtype)
            return sample.reshape(self._sample_shape)
        files = self.subset(rows).files
        array = np.empty((len(files), *self._sample_shape), self.dtype)
        for row, file in enumerate(files):
            array[row] = self._decode(file).reshape(self._sample_shape)
        return array

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def checksum(self) -> int:
        """Of the files' names and sizes, since reading them all would take an epoch."""
        sizes = [x.stat().st_size if isinstance(x, Path) else len(x.content) for x in self.files]
        return zlib.crc32(ascii([self.shape, [x.name for x in self.files], sizes]).encode())


def read_ahead(read: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """`map(read, items)`, in which threads work on the next two items while one is used."""

    def start(item: Any) -> "queue.SimpleQueue[Any]":
        def work() -> None:
            try:
                answer.put(read(item))
            except Exception as error:
                answer.put(error)

        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=work, name="minidl-read", daemon=True).start()
        return answer

    if not can_start_threads():
        yield from map(read, items)
        return
    pending = [start(item) for item in items[:2]]
    for following in range(2, len(items) + 2):
        result = pending.pop(0).get()
        if isinstance(result, Exception):
            raise result
        pending += [start(item) for item in items[following : following + 1]]
        yield result


def rows_by_class(op: str, labels: Any) -> list[NDArray[Any]]:
    """For each class that occurs in the labels `(N,)`, the numbers of its samples."""
    if np.ndim(labels) != 1 or labels.dtype.kind not in "biu" or not len(labels):
        raise ValueError(f"{op}: needs samples that each have one whole number as their class")
    counts = np.unique(labels, return_counts=True)[1]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])


def _rows(array: Any, rows: Any) -> Any:
    return array.subset(rows) if isinstance(array, LazyArray) else array[rows]


def _checked_images(images: ArrayLike) -> NDArray[Any]:
    if isinstance(images, LazyArray):
        return cast(NDArray[Any], images)
    array = np.asarray(images)
    if array.dtype == np.uint8:
        if array.ndim not in (3, 4):
            shapes = "(N, H, W) or (N, H, W, C)"
            raise ValueError(f"Dataset: uint8 images must be {shapes}, got {array.shape}")
        if array.ndim == 4 and array.shape[1] in (1, 3) and min(array.shape[2:]) > 4:
            raise ValueError(
                f"Dataset: uint8 images have their channels last, but {array.shape} has them "
                "first. Pass images.transpose(0, 2, 3, 1)"
            )
    elif array.dtype.kind != "f":
        raise TypeError(
            f"Dataset: images must be uint8 or float, got {array.dtype}. "
            'For pixels from 0 to 255, use images.astype("uint8")'
        )
    elif array.ndim == 0:
        raise ValueError("Dataset: images need a first axis that counts the samples")
    return array


def _checked_labels(labels: ArrayLike, count: int) -> NDArray[Any]:
    if isinstance(labels, LazyArray) and len(labels) == count:
        return cast(NDArray[Any], labels)
    array = np.asarray(labels)
    if array.shape[:1] != (count,):
        raise ValueError(f"Dataset: got {count} images but labels of shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Dataset: labels must be numbers, got {array.dtype}. "
            "Number the classes from 0 and pass their names as class_names"
        )
    if array.dtype == np.uint8 and array.ndim > 2:
        levels = np.unique(array[:100])
        if len(levels) > 20 and levels[-2] > 200:
            raise ValueError(
                "Dataset: these uint8 targets are images, and not masks of class numbers. "
                "Pass them as the model gives them: floats (N, C, H, W) from 0 to 1"
            )
    return array if array.dtype.kind == "f" else array.astype(np.int64)

"""Cuts a data set into batches of Tensors."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl import rng
from minidl.arraylike.promotion import common
from minidl.backend import Array, Backend, get_backend
from minidl.data.dataset import Dataset
from minidl.shapes import ceil_div, is_integer
from minidl.tensor import Tensor

Batch: TypeAlias = tuple[Tensor, Any]  # the labels are a Tensor, or None if there are none


class DataLoader:
    """Yields `(x, y)` Tensors on the active device, `batch_size` samples at a time.

    From uint8 images, `x` is float32 `(N, C, H, W)` from 0 to 1; float arrays pass through as they
    are. `transform` then gets the whole of `x`. `dataset` is a Dataset, or any object with
    `__len__` whose `__getitem__` returns an image or an `(image, label)` pair.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        is_pair = isinstance(dataset, tuple) and any(isinstance(x, Dataset) for x in dataset)
        if is_pair or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                "DataLoader: expected one Dataset, or an object with __len__ and __getitem__, "
                f"got {type(dataset).__name__}"
            )
        if not is_integer(batch_size) or batch_size < 1:
            raise ValueError(f"DataLoader: batch_size must be 1 or more, got {batch_size!r}")
        self.dataset, self.batch_size, self.transform = dataset, int(batch_size), transform
        self.shuffle, self.drop_last = shuffle, drop_last

    def __len__(self) -> int:
        """The number of batches."""
        samples = len(self.dataset)
        return samples // self.batch_size if self.drop_last else ceil_div(samples, self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self.fetch(self.plan(rng.draw_seed() if self.shuffle else 0))

    def plan(self, seed: int) -> list[NDArray[Any]]:
        """The sample numbers of each batch of one epoch. `seed` decides a shuffled order."""
        samples, size = len(self.dataset), self.batch_size
        order = (
            np.random.default_rng(seed).permutation(samples) if self.shuffle else np.arange(samples)
        )
        return [order[batch * size : (batch + 1) * size] for batch in range(len(self))]

    def fetch(self, plan: list[NDArray[Any]]) -> Iterator[Batch]:
        """The batches that `plan` lists."""
        backend = get_backend()
        source = _from_arrays if _is_plain(self.dataset) else _from_items
        for images, labels in source(self.dataset, plan, backend):
            x = Tensor.wrap(_as_input(images))
            y = None if labels is None else Tensor.wrap(labels)
            yield x if self.transform is None else self.transform(x), y


_Arrays: TypeAlias = tuple[Array, Array]


def _is_plain(dataset: Any) -> bool:
    """Whether the samples are the rows of two arrays, so that a batch is one indexing."""
    return type(dataset).__getitem__ is Dataset.__getitem__


def _from_arrays(dataset: Dataset, plan: list[NDArray[Any]], backend: Backend) -> Iterator[_Arrays]:
    images, labels = dataset.images, dataset.labels
    if not (plan and backend.device != "cpu" and backend.has_room_for(images.nbytes)):
        for rows in plan:
            yield backend.asarray(images[rows]), _moved(labels, backend, rows)
        return
    # Everything crosses to the device once an epoch, so that no step waits for the host.
    order = np.concatenate(plan)
    images, labels = backend.asarray(images), _moved(labels, backend, order)
    order = backend.asarray(order)
    for start, stop in itertools.pairwise(np.cumsum([0, *map(len, plan)]).tolist()):
        yield images[order[start:stop]], None if labels is None else labels[start:stop]


def _from_items(dataset: Any, plan: list[NDArray[Any]], backend: Backend) -> Iterator[_Arrays]:
    for rows in plan:
        items = [dataset[int(row)] for row in rows]
        pairs = [item if _has_label(item) else (item, None) for item in items]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("DataLoader: a sample must be an image or an (image, label) pair")
        images, labels = zip(*pairs, strict=True)
        batch = Dataset(_stacked(images), None if labels[0] is None else _stacked(labels))
        yield backend.asarray(batch.images), _moved(batch.labels, backend)


def _has_label(item: Any) -> bool:
    """A tuple is a pair. So is a list of two, unless it is a plain nested list of numbers."""
    if isinstance(item, list) and len(item) == 2:
        image, label = item
        return np.shape(image) != np.shape(label) or getattr(image, "ndim", 0) > 0
    return isinstance(item, tuple)


def _stacked(samples: tuple[Any, ...]) -> NDArray[Any]:
    try:
        arrays = [Tensor(sample, device="cpu").data for sample in samples]
    except TypeError as error:
        kinds = " or ".join(sorted({type(sample).__name__ for sample in samples}))
        raise TypeError(f"DataLoader: images and labels must hold numbers, got {kinds}") from error
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"DataLoader: samples must have one shape, got {sorted(shapes)}")
    kinds_of_number = list({array.dtype for array in arrays})
    return np.stack(arrays, dtype=common(kinds_of_number, [], force_float=False))


def _moved(labels: NDArray[Any] | None, backend: Backend, rows: Any = ...) -> Array:
    return None if labels is None else backend.asarray(labels[rows])


def _as_input(images: Array) -> Array:
    if images.dtype != np.uint8:
        return images
    pixels = images.astype(np.float32) / 255
    return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)

"""Cuts a data set into batches, and joins the samples of each batch into Tensors."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl.backend.base import Backend
from minidl.core import Array, Tensor, ceil_div, dtypes, get_backend, is_integer, rng
from minidl.data.augment import Augment
from minidl.data.dataset import Dataset, LazyArray, read_ahead, rows_by_class

Batch: TypeAlias = Any  # `(x, y)` with a Tensor or None as y, or whatever form the samples have


class DataLoader:
    """Yields `(x, y)` Tensors on the active device, `batch_size` samples at a time.

    From uint8 images, `x` is float32 `(N, C, H, W)` from 0 to 1; float arrays pass through as they
    are. `transform` then gets the whole of `x`; an Augment moves masks along.

    `dataset` is a Dataset, or any object with `__len__` whose `__getitem__` returns an image or an
    `(image, label)` pair. Samples may also be dicts or longer tuples: a batch then has their form,
    with a Tensor in each place.

    A `sampler` gives each epoch's sample numbers, in place of `shuffle`: a list, a BalancedSampler
    or any other iterable. One that draws from minidl's generator resumes exactly.
    """

    _keeps_tuples = False  # for the `step` of `fit`. Otherwise equal arrays in a pair are stacked
    sampler: Iterable[int] | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
        sampler: Iterable[int] | None = None,
    ) -> None:
        is_pair = isinstance(dataset, tuple) and any(isinstance(x, Dataset) for x in dataset)
        if is_pair or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                "DataLoader: expected one Dataset, or an object with __len__ and __getitem__, "
                f"got {type(dataset).__name__}"
            )
        if not is_integer(batch_size) or batch_size < 1:
            raise ValueError(f"DataLoader: batch_size must be 1 or more, got {batch_size!r}")
        if sampler is not None and shuffle:
            raise ValueError("DataLoader: a sampler decides the order, so leave out shuffle=True")
        if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable | None):
            raise TypeError(
                "DataLoader: a sampler must give its sample numbers again in each epoch, as a list "
                f"or a class with __iter__ does, got {type(sampler).__name__}"
            )
        self.dataset, self.batch_size, self.transform = dataset, int(batch_size), transform
        self.shuffle, self.drop_last, self.sampler = shuffle, drop_last, sampler

    @property
    def is_random(self) -> bool:
        """Whether the order of an epoch may depend on its seed."""
        return self.shuffle or self.sampler is not None

    def __len__(self) -> int:
        """The number of batches."""
        samples = self.dataset if self.sampler is None else self.sampler
        count = len(samples if isinstance(samples, Sized) else self._order(0))
        return count // self.batch_size if self.drop_last else ceil_div(count, self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self.fetch(self.plan(rng.draw_seed() if self.is_random else 0))

    def plan(self, seed: int) -> list[NDArray[Any]]:
        """The sample numbers of each batch of one epoch. `seed` decides a random order."""
        order, size = self._order(seed), self.batch_size
        stop = len(order) - (size - 1 if self.drop_last else 0)
        return [order[start : start + size] for start in range(0, stop, size)]

    def _order(self, seed: int) -> NDArray[Any]:
        count = len(self.dataset)
        if self.sampler is None:
            return (np.random.default_rng(seed).permutation if self.shuffle else np.arange)(count)
        # The sampler's draws follow from `seed` alone, which a resume and every process share.
        state = rng.get_rng_state()
        try:
            rng.manual_seed(seed)
            order = np.array(list(self.sampler))
        finally:
            rng.set_rng_state(state)
        is_whole = order.ndim == 1 and order.dtype.kind in "iu"
        if len(wrong := order[(order < 0) | (order >= count)] if is_whole else order):
            numbers = f"whole numbers from 0 to {count - 1}"
            raise ValueError(f"DataLoader: a sampler gives {numbers}, got {wrong[0]}")
        return order

    def fetch(self, plan: list[NDArray[Any]]) -> Iterator[Batch]:
        """The batches that `plan` lists."""
        backend, wrap = get_backend(), Tensor.wrap
        if type(self.dataset).__getitem__ is Dataset.__getitem__:  # a batch is one indexing
            arrays = _from_arrays(self.dataset, plan, backend)
            batches = ((wrap(as_input(x)), None if y is None else wrap(y)) for x, y in arrays)
        else:
            samples = ([self.dataset[int(row)] for row in rows] for rows in plan)
            batches = (collate(items, backend, self._keeps_tuples) for items in samples)
        yield from batches if self.transform is None else map(self._transformed, batches)

    def _transformed(self, batch: Batch) -> Batch:
        assert self.transform is not None
        if not isinstance(batch, tuple):
            return self.transform(batch)
        x, y = batch[0], batch[-1]
        is_mask = isinstance(y, Tensor) and y.ndim > 2 and y.shape[-2:] == np.shape(x)[-2:]
        if is_mask and isinstance(self.transform, Augment):
            x, y = self.transform.with_mask(x, y)
            return x, *batch[1:-1], y
        return self.transform(x), *batch[1:]


class BalancedSampler:
    """The sample numbers of an epoch as long as `data`, in which all classes are equally common.

    The samples of a rare class are repeated, and each epoch sees other ones of a common class.
    `data` is a Dataset, or any sequence of `(image, label)` pairs.

        DataLoader(train, 64, sampler=BalancedSampler(train))
    """

    def __init__(self, data: Any) -> None:
        pairs = (data[row] for row in range(len(data)))
        labels = data.labels if isinstance(data, Dataset) else np.array([x[-1] for x in pairs])
        self._classes, self._count = rows_by_class("BalancedSampler", labels), len(data)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        shuffled = np.random.default_rng(rng.draw_seed()).permutation
        share, rest = divmod(self._count, len(self._classes))
        sizes = share + shuffled(np.arange(len(self._classes)) < rest)
        drawn = [np.resize(shuffled(rows), n) for rows, n in zip(self._classes, sizes, strict=True)]
        return map(int, shuffled(np.concatenate(drawn)))


def _from_arrays(dataset: Dataset, plan: list[NDArray[Any]], backend: Backend) -> Iterator[Batch]:
    """The batches of a plain Dataset, as pairs of arrays on the backend's device."""
    images, labels = dataset.images, dataset.labels
    is_lazy = isinstance(images, LazyArray) or isinstance(labels, LazyArray)
    if is_lazy or not (plan and backend.device != "cpu" and backend.has_room_for(images.nbytes)):
        each: Any = read_ahead if is_lazy else map
        for x, y in each(dataset.__getitem__, plan):
            yield backend.asarray(x), None if y is None else backend.asarray(y)
        return
    # Everything crosses to the device once an epoch, so that no step waits for the host.
    order = np.concatenate(plan)
    labels = None if labels is None else backend.asarray(labels[order])
    images, order = backend.asarray(images), backend.asarray(order)
    for start, stop in itertools.pairwise(np.cumsum([0, *map(len, plan)]).tolist()):
        yield images[order[start:stop]], None if labels is None else labels[start:stop]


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
    return np.stack(arrays, dtype=dtypes.common(kinds_of_number, [], force_float=False))


def as_input(images: Array) -> Array:
    """uint8 images as float32 `(N, C, H, W)` from 0 to 1. Floats stay as they are."""
    if images.dtype != np.uint8:
        return images
    pixels = images.astype(np.float32) / 255
    return pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)

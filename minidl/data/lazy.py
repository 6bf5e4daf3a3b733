"""Images that stay in their files until a batch needs them."""

import copy
import queue
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minidl.backend.cpu.threads import can_start_threads

T = TypeVar("T")


class LazyArray:
    """The array `(N, ...)` of `decode(file)` for each of `files`. Indexing reads them."""

    def __init__(
        self,
        files: Sequence[Any],
        decode: Callable[[Any], Any],
        shape: Sequence[int],
        dtype: DTypeLike,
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

    def subset(self, rows: Any) -> Self:
        """Some of the rows, which are still not read."""
        part = copy.copy(self)
        part.files = [self.files[row] for row in np.arange(len(self))[rows]]
        return part

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if isinstance(rows, int | np.integer):
            return np.asarray(self._decode(self.files[rows]), self.dtype).reshape(
                self._sample_shape
            )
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

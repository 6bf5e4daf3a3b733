"""Large arrays, in memory that was used before.

The system hands out fresh memory one page fault at a time, which would cost a fifth of a training
step. So we keep large buffers, and lend one out again once no array refers to it any more.
"""

import math
import threading
import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import DTypeLike

from minidl._support.forking import reset_after_fork
from minidl.core import Array, Shape

SMALLEST_BYTES = 1 << 17  # malloc reuses smaller blocks well
POOL_BYTES = 1 << 30
ALIGNMENT = 64  # a cache line


class _Buffer:
    def __init__(self, size: int) -> None:
        raw = np.empty(size + ALIGNMENT, np.uint8)
        self.memory = raw[-raw.ctypes.data % ALIGNMENT :][:size].data
        self.loan: weakref.ref[Array] | None = None

    def is_free(self) -> bool:
        return self.loan is None or self.loan() is None

    def lend(self, count: int, dtype: DTypeLike) -> Array:
        # Every view of this array keeps it alive as its `base`, so it dies with the last of them.
        array = np.frombuffer(self.memory, dtype, count)
        self.loan = weakref.ref(array)
        return array


class _Pool:
    def __init__(self) -> None:
        self.buffers: dict[int, list[_Buffer]] = defaultdict(list)
        self.lock = threading.Lock()

    def lend(self, count: int, dtype: DTypeLike, nbytes: int) -> Array:
        step = 1 << (nbytes.bit_length() - 3)  # four sizes to a doubling, so that near sizes share
        size = -(-nbytes // step) * step
        with self.lock:
            for buffer in self.buffers[size]:
                if buffer.is_free():
                    return buffer.lend(count, dtype)
            if not self._make_room(size):
                return np.empty(count, dtype)
            self.buffers[size].append(_Buffer(size))
            return self.buffers[size][-1].lend(count, dtype)

    def _make_room(self, size: int) -> bool:
        def fits() -> bool:
            return size + sum(n * len(same) for n, same in self.buffers.items()) <= POOL_BYTES

        if not fits():
            for same in self.buffers.values():
                same[:] = [buffer for buffer in same if not buffer.is_free()]
        return fits()


_pool = _Pool()
reset_after_fork(_pool.__init__)  # type: ignore[misc]


def empty(shape: Shape, dtype: DTypeLike) -> Array:
    """Like `np.empty`."""
    count = math.prod(shape)
    nbytes = count * np.dtype(dtype).itemsize
    if not SMALLEST_BYTES <= nbytes <= POOL_BYTES // 2:
        return np.empty(shape, dtype)
    return _pool.lend(count, dtype, nbytes).reshape(shape)

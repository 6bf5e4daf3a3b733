"""Matrix products on our own threads, with BLAS kept to one thread in each.

BLAS's own threads spin for a while after each product, and would take the cores from ours.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu.memory import empty
from minidl.backend.numpy.blocks import CHUNK_BYTES, PRODUCTS_A_BYTE, in_chunks
from minidl.forking import reset_after_fork

SMALL_PRODUCT = 1 << 16  # multiply-adds. BLAS does not start threads for so few.
FEW_RESULTS = 500  # for so few, np.matmul keeps the GIL however long the sums are; np.dot does not


class _Control(NamedTuple):
    get: Callable[[], int]
    set: Callable[[int], object]


@functools.cache
def _controls() -> list[_Control]:
    """How to read and set the thread count of each BLAS in this process."""
    from threadpoolctl import ThreadpoolController

    controls = []
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        control = _Control(library.get_num_threads, library.set_num_threads)
        # threadpoolctl lets only one thread set OpenBLAS's count, and any thread may call us.
        for prefix, suffix in itertools.product(["", "scipy_"], ["", "64_", "_64"]):
            names = [f"{prefix}openblas_{verb}_num_threads{suffix}" for verb in ("get", "set")]
            if hasattr(library.dynlib, names[0]):
                control = _Control(*(getattr(library.dynlib, name) for name in names))
        controls.append(control)
    return controls


class _SingleThreaded:
    """BLAS's thread count belongs to the process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users: set[int] = set()
        self.counts: list[tuple[_Control, int]] = []

    def __enter__(self) -> None:
        with self.lock:
            self.users.add(threading.get_ident())
            if not self.counts:
                self.counts = [(control, control.get()) for control in _controls()]
                for control, _ in self.counts:
                    control.set(1)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users.discard(threading.get_ident())
            if not self.users:
                self._restore()

    def _restore(self) -> None:
        for control, count in self.counts:
            control.set(count)
        self.counts = []

    def after_fork(self) -> None:
        self.lock, self.users = threading.Lock(), set()
        self._restore()


single_threaded = _SingleThreaded()
reset_after_fork(single_threaded.after_fork)


def multiply(a: Array, b: Array, out: Array) -> Array:
    """`np.matmul(a, b, out=out)`, during which other threads can run."""
    is_stack = out.size > math.prod(out.shape[-2:])
    # np.dot takes a 1 x 1 matrix for a factor, and skips a factor of zero, NaN and all.
    if out.size > FEW_RESULTS or is_stack or a.shape[-1] == 1:
        return np.matmul(a, b, out=out)
    out[...] = np.dot(a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:]))
    return out


def matmul(a: Array, b: Array) -> Array:
    """`(n, k) @ (k, m)`, with the longest of the three axes divided among the threads."""
    (rows, depth), columns = a.shape, b.shape[1]
    products = rows * depth * columns
    if products <= SMALL_PRODUCT:
        return a @ b
    cost = products // PRODUCTS_A_BYTE + a.nbytes + b.nbytes
    with single_threaded:
        if cost < 2 * CHUNK_BYTES:
            return a @ b
        has_few_results = rows * columns <= FEW_RESULTS and b.flags.f_contiguous
        if depth > 4 * max(rows, columns) and not has_few_results:
            return in_chunks(lambda part: a[:, part] @ b[part], depth, cost // depth)
        out = empty((rows, columns), a.dtype)

        def some_rows(part: slice) -> None:
            multiply(a[part], b, out[part])

        def some_columns(part: slice) -> None:
            multiply(a, b[:, part], out[:, part])

        work, count = (some_rows, rows) if rows >= columns else (some_columns, columns)
        in_chunks(work, count, cost // count)
    return out

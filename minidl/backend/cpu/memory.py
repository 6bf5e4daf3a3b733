"""Large arrays, in memory that was used before.

The system hands out fresh memory one page fault at a time, which would cost a fifth of a training
step. So we keep large buffers, and lend one out again once no array refers to it any more.
"""

import math
import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import DTypeLike

from minidl.core import Array, Shape

SMALLEST_BYTES = 1 << 17  # malloc reuses smaller blocks well
POOL_BYTES = 1 << 30
ALIGNMENT = 64  # a cache line


class _Loan(weakref.ref[Array]):
    """The array that lies in `memory`. All its views keep it alive, so it dies with the last."""

    memory: memoryview


# Each change to these is a single call, so neither threads nor Ctrl-C nor a fork can spoil them.
_loans: dict[int, _Loan] = {}  # by the id of the memory
_ended: dict[int, list[_Loan]] = defaultdict(list)  # by its size


def empty(shape: Shape, dtype: DTypeLike) -> Array:
    """Like `np.empty`."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not SMALLEST_BYTES <= nbytes <= POOL_BYTES // 2:
        return np.empty(shape, dtype)
    step = 1 << (nbytes.bit_length() - 3)  # so that near sizes share, a doubling has only four
    size = -(-nbytes // step) * step
    try:
        memory = _ended[size].pop().memory
    except IndexError:
        if size + sum(len(loan.memory) for loan in list(_loans.values())) > POOL_BYTES:
            _loans.clear()  # memory that is still in use now belongs to its array alone
            _ended.clear()
        raw = np.empty(size + ALIGNMENT, np.uint8)
        memory = raw[-raw.ctypes.data % ALIGNMENT :][:size].data
    array = np.frombuffer(memory[:nbytes], dtype)
    loan = _Loan(array, _ended[size].append)
    loan.memory, _loans[id(memory)] = memory, loan
    return array.reshape(shape)

"""Interpolation along one axis as matrix products, each with a block of a banded matrix."""

import math

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.numpy import layout
from minidl.core import Array
from minidl.core.resampling import Taps

MOST_TAPS = 16
BLOCK = 32  # outputs. A larger block multiplies more zeros, and a smaller one takes more calls


def resample(x: Array, axis: int, taps: Taps) -> Array:
    """`Backend.resample` of finite numbers. An infinity would spoil its whole block."""
    order = layout.memory_order(x)
    x, axis = layout.dense(x.transpose(order)), order.index(axis)
    y = empty((*x.shape[:axis], len(taps.indices), *x.shape[axis + 1 :]), x.dtype)
    source, target = (a.reshape(math.prod(a.shape[:axis]), a.shape[axis], -1) for a in (x, y))
    for first in range(0, len(taps.indices), BLOCK):
        outputs = slice(first, first + BLOCK)
        inputs, matrix = _block(taps.indices[outputs], taps.weights[outputs].astype(x.dtype))
        if source.shape[2] == 1:
            np.matmul(source[:, inputs, 0], matrix.T, out=target[:, outputs, 0])
        else:
            np.matmul(matrix, source[:, inputs], out=target[:, outputs])
    return y.transpose(np.argsort(order))


def _block(indices: Array, weights: Array) -> tuple[slice, Array]:
    """The inputs that some outputs read, and the matrix `(outputs, inputs)` of their weights."""
    rows, taps = np.nonzero(weights)
    columns = indices[rows, taps]
    start, stop = (columns.min(), columns.max() + 1) if len(columns) else (0, 1)
    matrix = np.zeros((len(indices), stop - start), weights.dtype)
    np.add.at(matrix, (rows, columns - start), weights[rows, taps])
    return slice(start, stop), matrix

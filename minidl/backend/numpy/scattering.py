"""Adding values at integer indices, through one flat index."""

import math

import numpy as np

from minidl.core import Array, Shape


def scatter_add(values: Array, key: tuple[Array, ...], shape: Shape) -> Array:
    """`Backend.scatter_add` for indices that are in range, along the leading axes."""
    flat = np.zeros((), np.intp)
    for index, length in zip(key, shape, strict=False):
        index = index.astype(np.intp, copy=False)
        flat = flat * length + (index % length if index.min() < 0 else index)
    if (run := math.prod(shape[len(key) :])) > 1:
        flat = flat[..., None] * run + np.arange(run)
    total = np.bincount(flat.ravel(), values.ravel(), math.prod(shape))  # which sums in float64
    return total.reshape(shape).astype(values.dtype)

"""Averages that neither overflow nor round twice, in any dtype."""

from collections.abc import Callable

import numpy as np

from minidl.backend.base import Array


def average(x: Array, sums: Callable[[Array], Array], counts: Array) -> Array:
    """`sums(x) / counts` in the dtype of `x`, without overflowing it on the way."""
    if x.dtype.kind == "f":
        wide = np.promote_types(x.dtype, np.float32)
        return (sums(x.astype(wide, copy=False)) / counts.astype(wide)).astype(x.dtype, copy=False)

    # Only a small divisor_override can lift an average out of the dtype's range. It saturates.
    limits = np.iinfo(x.dtype)
    if x.dtype.itemsize < 8:
        mean = _rounded_quotient(sums(x.astype(np.int64)), counts)
        return mean.clip(limits.min, limits.max).astype(x.dtype)

    # Nothing is wider than 64 bits, so divide the upper and the lower 32 as in long division.
    upper, carried = divmod(sums((x >> 32).astype(np.int64)), counts)
    lower = _rounded_quotient((carried << 32) + sums((x & 0xFFFFFFFF).astype(np.int64)), counts)
    upper, lower = upper + (lower >> 32), lower & 0xFFFFFFFF
    mean = ((upper << 32) + lower).astype(x.dtype)
    mean[upper < limits.min >> 32] = limits.min
    mean[upper > limits.max >> 32] = limits.max
    return mean


def _rounded_quotient(totals: Array, counts: Array) -> Array:
    """`totals / counts` as the nearest integer. A half goes to the even neighbour."""
    quotient, remainder = divmod(totals, counts)
    return quotient + (2 * remainder + quotient % 2 > counts)

"""NumPy's functions that split a tensor, or move and repeat its elements."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.functions.joining import concatenate
from minidl.functions.reducing import along
from minidl.shapes import Sizes, checked_count, is_integer
from minidl.tensor import Axes, Operand, Tensor, as_tensor


def expand_dims(x: Operand, axis: Sizes) -> Tensor:
    """A view with a new axis of length one at each `axis` of the result."""
    x = as_tensor(x)
    rank = x.ndim + int(np.size(axis))
    new = normalize_axis_tuple(axis, rank, "expand_dims: axis")
    return x[*[None if i in new else slice(None) for i in range(rank)]]


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """A view in which `axis`, by default every axis, runs backwards."""
    x = as_tensor(x)
    axes = x._axes(axis)
    return x[*[slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)]]


def split(x: Operand, indices_or_sections: Sizes, axis: int = 0) -> list[Tensor]:
    """Views of `x` along `axis`: a number of equal sections, or the parts between some indices."""
    x, axis = along("split", x, axis)
    length, given = x.shape[axis], indices_or_sections
    if np.ndim(given):
        cuts = _integers("split", "indices_or_sections", given)
    else:
        count = checked_count("split", "indices_or_sections", given, minimum=1)
        if length % count:
            raise ValueError(
                f"split: axis {axis} of shape {x.shape} does not divide into {count} equal "
                "sections. For other parts, list the indices at which to cut"
            )
        cuts = [length // count * i for i in range(1, count)]
    leading = [slice(None)] * axis
    return [x[*leading, start:stop] for start, stop in itertools.pairwise([0, *cuts, None])]


def roll(x: Operand, shift: Sizes, axis: Axes = None) -> Tensor:
    """`x` with its elements moved on by `shift` along `axis`. Those that leave come in again.

    Both may be sequences. Without an axis, the elements move in row-major order.
    """
    x = as_tensor(x)
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    shifts = _integers("roll", "shift", shift)
    axes = normalize_axis_tuple(axis, x.ndim, "roll: axis", allow_duplicate=True)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: got {len(shifts)} numbers as shift for {len(axes)} axes")
    for steps, index in np.broadcast(shifts, axes):
        length = x.shape[index]
        cut = -steps if abs(steps) <= length else -steps % max(length, 1)
        x = concatenate(split(x, [cut], index)[::-1], index)
    return x


def repeat(x: Operand, repeats: Sizes, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row along `axis`; by default of the flattened tensor.

    `repeats` is one count, or a count for each element along the axis.
    """
    x, axis = along("repeat", x, axis)
    counts = [
        checked_count("repeat", "repeats", n) for n in _integers("repeat", "repeats", repeats)
    ]
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        copies = expand_dims(x, axis + 1).broadcast_to(*before, length, *counts, *after)
        return copies.copy().reshape(*before, length * counts[0], *after)
    if len(counts) != length:
        raise ValueError(f"repeat: repeats has {len(counts)} counts for an axis of length {length}")
    return x[*[slice(None)] * axis, np.arange(length).repeat(counts)]


def _integers(op: str, name: str, value: Sizes) -> Sequence[int]:
    values: list[int] = np.atleast_1d(np.asarray(value)).tolist()
    if not all(map(is_integer, values)):
        raise TypeError(f"{op}: {name} must be an integer or a list of integers, got {value!r}")
    return values

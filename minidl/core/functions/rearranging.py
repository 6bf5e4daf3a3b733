"""NumPy's functions that split a tensor, or move, repeat and sort its elements."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.core import Axes, Operand, Tensor, as_tensor, with_hints
from minidl.core.functions.joining import concatenate
from minidl.core.functions.reducing import along
from minidl.core.ops import movement
from minidl.core.shapes import Sizes, checked_count, is_integer


@with_hints
def expand_dims(x: Operand, axis: Sizes) -> Tensor:
    """A view with a new axis of length one at each `axis` of the result."""
    x = as_tensor(x)
    rank = x.ndim + int(np.size(axis))
    new = normalize_axis_tuple(axis, rank, "expand_dims: axis")
    return x[*[None if i in new else slice(None) for i in range(rank)]]


@with_hints
def flip(x: Operand, axis: Axes = None) -> Tensor:
    """A view in which `axis`, by default every axis, runs backwards."""
    x = as_tensor(x)
    axes = x._axes(axis)
    return x[*[slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)]]


@with_hints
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


@with_hints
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


@with_hints
def repeat(x: Operand, repeats: Sizes, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row along `axis`; by default of the flattened tensor.

    `repeats` is one count, or a count for each element along the axis.
    """
    x, axis = along("repeat", x, axis)
    given = _integers("repeat", "repeats", repeats)
    counts = [checked_count("repeat", "repeats", n) for n in given]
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


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


@with_hints
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """The elements of `x` at `indices` along `axis`. Both have the same number of axes.

    Their other axes broadcast. Along `axis`, the result has the length of `indices`.
    """
    op = "take_along_axis"
    x, axis = along(op, x, axis)
    indices = indices if isinstance(indices, Tensor) else Tensor(indices, device=x.device)
    if indices.dtype.kind not in "iu":
        raise TypeError(f'{op}: indices must be integers, got {indices.dtype}. Use astype("int64")')
    pairs = list(zip(x.shape, indices.shape, strict=False))
    pairs[axis : axis + 1] = [(x.shape[axis], 1)]
    if indices.ndim != x.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"{op}: indices of shape {indices.shape} do not fit shape {x.shape}. They need as "
            f"many axes, and all but axis {axis} must broadcast"
        )
    shape = np.broadcast_shapes(*zip(*pairs, strict=True))
    return x.broadcast_to(shape).apply(movement.Take(axis), indices)


@with_hints
def argsort(x: Operand, axis: int | None = -1) -> Tensor:
    """The indices that sort `x` along `axis`, in its shape. It is stable, and NaN comes last."""
    x, axis = along("argsort", x, axis)
    return x.apply(movement.ArgSort(axis))


@with_hints
def sort(x: Operand, axis: int | None = -1) -> Tensor:
    """The elements in ascending order along `axis`, in the shape of `x`. NaN comes last."""
    x, axis = along("sort", x, axis)
    return take_along_axis(x, argsort(x, axis), axis)


@with_hints
def topk(x: Operand, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest, or else smallest, `(values, indices)` along `axis`, the best first.

    Both have length `k` along `axis`. Among equals the first wins, and NaN counts as the largest.
    """
    x, axis = along("topk", x, axis)
    length = x.shape[axis]
    if checked_count("topk", "k", k) > length:
        raise ValueError(f"topk: k={k} is more than the {length} elements along axis {axis}")
    # Sorting the reversed axis, and reversing the result, keeps equals in their order.
    order = length - 1 - flip(argsort(flip(x, axis), axis), axis) if largest else argsort(x, axis)
    indices = order[*[slice(None)] * axis, :k]
    return TopK(take_along_axis(x, indices, axis), indices)

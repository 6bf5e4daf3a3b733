"""Sorting along an axis, and picking elements by their indices along it."""

from typing import NamedTuple

import numpy as np

from minidl.functions.rearranging import flip
from minidl.functions.reducing import along
from minidl.ops import lookup
from minidl.shapes import checked_count
from minidl.tensor import Operand, Tensor


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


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
    return x.broadcast_to(shape).apply(lookup.Take(axis), indices)


def argsort(x: Operand, axis: int | None = -1) -> Tensor:
    """The indices that sort `x` along `axis`, in its shape. It is stable, and NaN comes last."""
    x, axis = along("argsort", x, axis)
    return x.apply(lookup.ArgSort(axis))


def sort(x: Operand, axis: int | None = -1) -> Tensor:
    """The elements in ascending order along `axis`, in the shape of `x`. NaN comes last."""
    x, axis = along("sort", x, axis)
    return take_along_axis(x, argsort(x, axis), axis)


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

"""NumPy's functions that join, extend and split tensors, or move, repeat and sort elements."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minidl.core import Axes, Operand, Tensor, as_tensor, as_tensors, dtypes, with_hints
from minidl.core.ops import movement
from minidl.core.shapes import Sizes, checked_count, is_integer


@with_hints
def concatenate(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have. Their other axes must agree."""
    first, *rest = _parts("concatenate", tensors)
    return first.apply(movement.Concatenate(normalize_axis_index(axis, first.ndim)), *rest)


@with_hints
def stack(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts("stack", tensors)
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError(f"stack: all shapes must be equal, got {[part.shape for part in parts]}")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return concatenate([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


def _parts(op: str, tensors: Iterable[Operand]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{op}: needs at least one tensor")
    return as_tensors(*parts)


def pad(
    x: Operand,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: float = 0,
) -> Tensor:
    """Extend every axis, as `numpy.pad` does.

    `pad_width` is one width, one `(before, after)` pair, or one pair for each axis.
    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    x, widths = as_tensor(x), np.asarray(pad_width)
    if widths.shape not in ((), (1,), (2,), (1, 2), (x.ndim, 2)) or widths.dtype.kind not in "iu":
        raise ValueError(
            f"pad: pad_width for shape {x.shape} is an integer, a (before, after) pair or "
            f"{x.ndim} such pairs, got {pad_width!r}"
        )
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width must not be negative, got {pad_width!r}")
    pairs = tuple((int(a), int(b)) for a, b in np.broadcast_to(widths, (x.ndim, 2)))
    if mode == "constant":
        return x.apply(movement.Pad(pairs, dtypes.plain_number(constant_values)))
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad: mode is constant, edge, reflect, symmetric or wrap, got {mode!r}")
    for axis, pair in enumerate(pairs):
        if any(pair):
            x = _extended(x, axis, *pair, mode)
    return x


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """`x` between two margins, which are slices of it if it is long enough."""
    leading, length = [slice(None)] * axis, x.shape[axis]
    if max(before, after) >= length:
        indices = np.pad(np.arange(length), (before, after), mode)  # type: ignore[call-overload]
        return x[*leading, indices]
    first, last = {
        "edge": (slice(1), slice(-1, None)),
        "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
        "symmetric": (slice(before - 1, None, -1), slice(-1, -1 - after, -1)),
        "wrap": (slice(-before, None), slice(after)),
    }[mode]

    def margin(part: slice, width: int) -> list[Tensor]:
        shape = *x.shape[:axis], width, *x.shape[axis + 1 :]
        return [x[*leading, part].broadcast_to(shape)] if width else []

    return concatenate([*margin(first, before), x, *margin(last, after)], axis)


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


def along(op: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """`x` and a checked axis of it. As in NumPy, None stands for the flattened tensor."""
    x = as_tensor(x)
    if axis is None or x.ndim == 0:
        x, axis = x.flatten(), axis or 0
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"{op}: axis must be one integer, got {axis!r}")
    return x, normalize_axis_index(axis, x.ndim, op)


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

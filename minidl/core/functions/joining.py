"""Functions that join tensors or extend one."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minidl.core import Operand, Tensor, as_tensor, as_tensors, with_hints
from minidl.core.dtypes import plain_number
from minidl.core.ops import movement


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
        return x.apply(movement.Pad(pairs, plain_number(constant_values)))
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

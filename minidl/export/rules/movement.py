"""Rules for the ops that move, pick or sort elements. Their bounds may follow the free axes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core import Tensor
from minidl.core.ops import movement
from minidl.export.alignment import Aligned, FreeNumber
from minidl.export.graph import Graph

_END = 2**62  # beyond any axis. ONNX clips a forward slice's bounds, as Python does


def reshape(graph: Graph, aligned: Aligned, op: movement.Reshape, x: str) -> str:
    free = aligned.free_axes()
    if len(free) == 1 and 0 not in aligned.value.shape:
        shape = [-1 if axis in free else size for axis, size in enumerate(aligned.value.shape)]
        return graph.node("Reshape", x, graph.integers(shape))
    return graph.node("Reshape", x, graph.integers(aligned.shape()), allowzero=1)


def transpose(graph: Graph, aligned: Aligned, op: movement.Transpose, x: str) -> str:
    return graph.node("Transpose", x, perm=op.axes) if op.axes else x


def broadcast_to(graph: Graph, aligned: Aligned, op: movement.BroadcastTo, x: str) -> str:
    return graph.node("Expand", x, graph.integers(aligned.shape()))


def pad(graph: Graph, aligned: Aligned, op: movement.Pad, x: str) -> str:
    return graph.pad(x, op.widths, np.full((), op.value, aligned.value.dtype))


def index(graph: Graph, aligned: Aligned, op: movement.Index, x: str) -> str:
    """First the slices, then the new axes, then the integers and arrays."""
    rank = aligned.inputs[0].rank
    aligned.varies(lambda value: value.op.key)  # refuses a key that was read out of the input
    aligned.fixed(lambda value: [type(part) for part in _plain_key(value.op, rank)])
    key = _plain_key(op, rank)
    if any(isinstance(part, np.ndarray) and part.dtype == bool for part in key):
        aligned.refuse("a single True or False as an index has no ONNX rule. None adds an axis")

    def part_at(place: int) -> Callable[[Any], Any]:
        return lambda value: _plain_key(value.op, rank)[place]

    old_places = [place for place, part in enumerate(key) if part is not None]
    for axis, place in enumerate(old_places):
        if isinstance(key[place], slice):
            x = _slice(graph, aligned, x, axis, part_at(place))
    if new_places := [place for place, part in enumerate(key) if part is None]:
        x = graph.node("Unsqueeze", x, graph.integers(new_places))

    # Now `x` has one axis for each part of the key.
    picked = [place for place in old_places if not isinstance(key[place], slice)]
    if all(isinstance(key[place], int) for place in picked):
        for place in reversed(picked):
            x = graph.node("Gather", x, graph.scalar(aligned.number(part_at(place))), axis=place)
        return x
    arrays = [aligned.fixed(part_at(place)) for place in picked]
    if len(picked) == 1:
        return graph.node("Gather", x, graph.constant(arrays[0]), axis=picked[0])

    others = [place for place in range(len(key)) if place not in picked]
    points = np.stack(np.broadcast_arrays(*arrays), axis=-1)
    x = graph.node("Transpose", x, perm=picked + others)
    x = graph.node("GatherND", x, graph.constant(points))
    # NumPy leaves the arrays' axes in front, unless the arrays stand side by side in the key.
    places = [i for i, p in enumerate(op.key) if not (p is None or p is ... or type(p) is slice)]
    if places[-1] - places[0] >= len(places):
        return x
    order = list(range(points.ndim - 1, aligned.rank))
    order[picked[0] : picked[0]] = range(points.ndim - 1)
    return graph.node("Transpose", x, perm=order)


def _plain_key(op: movement.Index, rank: int) -> list[Any]:
    """The key as None, slices, ints and int64 arrays, with a part for each of `rank` axes."""
    parts: list[Any] = []
    for part in op.key:
        if part is None or part is ... or isinstance(part, slice):
            parts.append(part)
            continue
        array = Tensor(part, device="cpu").data
        if array.dtype == bool:
            parts.extend(array.nonzero() if array.ndim else [array])
        else:
            parts.append(array.astype(np.int64) if array.ndim else int(array))
    rest = [slice(None)] * (rank - sum(part is not None and part is not ... for part in parts))
    place = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[place : place + 1] = rest
    return parts


def _slice(graph: Graph, aligned: Aligned, x: str, axis: int, read: Callable[[Any], slice]) -> str:
    stride = operator.index(aligned.fixed(lambda value: read(value).step) or 1)

    def cut(x: str, start: int | FreeNumber, stop: int | FreeNumber, stride: int) -> str:
        if (start, stop, stride) == (0, _END, 1):
            return x
        return graph.node("Slice", x, *(graph.integers([n]) for n in (start, stop, axis, stride)))

    def bound(name: str, default: int) -> int | FreeNumber:
        def read_bound(value: Any) -> int:
            if (given := getattr(read(value), name)) is None:
                return default
            return operator.index(given) if stride > 0 else -1 - operator.index(given)

        return aligned.number(read_bound)

    # ONNX clips a backward slice in its own way. So reverse the axis, and mirror the bounds.
    if stride < 0:
        x = cut(x, -1, -_END, -1)
    numbers = bound("start", 0), bound("stop", _END), abs(stride)

    source = aligned.inputs[0]
    longest = max(version.shape[axis] for version in source.versions)
    reaches_far = any(isinstance(n, int) and longest <= abs(n) < _END for n in numbers)
    if reaches_far and axis in source.free_axes():
        aligned.refuse(
            "it slices the batch further out than the traced batches reach, so a larger batch "
            "may run other ops. Export with an example that is longer than the slice"
        )
    return cut(x, *numbers)


def take(graph: Graph, aligned: Aligned, op: movement.Take, x: str, indices: str) -> str:
    others = [axis for axis in range(aligned.rank) if axis != op.axis]
    if all(set(aligned.inputs[1].lengths_of(axis)) == {1} for axis in others):  # as in an embedding
        flat = graph.node("Reshape", indices, graph.integers([-1]))
        return graph.node("Gather", x, flat, axis=op.axis)
    indices = graph.node("Expand", indices, graph.integers(aligned.shape()))
    return graph.node("GatherElements", x, indices, axis=op.axis)


def put(graph: Graph, aligned: Aligned, op: movement.Put, values: str, indices: str) -> str:
    zeros = graph.node("Expand", graph.constant(0, like=values), graph.integers(aligned.shape()))
    indices = graph.node("Expand", indices, graph.node("Shape", values))
    return graph.node("ScatterElements", zeros, indices, values, axis=op.axis, reduction="add")


def argsort(graph: Graph, aligned: Aligned, op: movement.ArgSort, x: str) -> str:
    length = graph.node("Shape", x, start=op.axis, end=op.axis + 1)
    return graph.node("TopK", x, length, axis=op.axis, largest=0)


RULES: dict[type, Callable[..., str]] = {
    movement.Reshape: reshape,
    movement.Transpose: transpose,
    movement.BroadcastTo: broadcast_to,
    movement.Concatenate: lambda graph, _, op, *parts: graph.node("Concat", *parts, axis=op.axis),
    movement.Pad: pad,
    movement.Index: index,
    movement.Take: take,
    movement.Put: put,
    movement.ArgSort: argsort,
}

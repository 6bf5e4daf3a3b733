"""Rules for the ops that move elements. Their shapes and bounds may follow the free axes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core.ops import movement
from minidl.core.tensor import Tensor
from minidl.export.graph import Graph
from minidl.export.steps import Formula, Step

_END = 2**62  # beyond any axis. ONNX clips a forward slice's bounds, as Python does


def reshape(graph: Graph, step: Step, op: movement.Reshape, x: str) -> str:
    free = step.free_axes()
    if len(free) == 1 and 0 not in step.value.shape:
        shape = [-1 if axis in free else size for axis, size in enumerate(step.value.shape)]
        return graph.node("Reshape", x, graph.integers(shape))
    return graph.node("Reshape", x, graph.integers(step.shape()), allowzero=1)


def transpose(graph: Graph, step: Step, op: movement.Transpose, x: str) -> str:
    return graph.node("Transpose", x, perm=op.axes) if op.axes else x


def broadcast_to(graph: Graph, step: Step, op: movement.BroadcastTo, x: str) -> str:
    return graph.node("Expand", x, graph.integers(step.shape()))


def concatenate(graph: Graph, step: Step, op: movement.Concatenate, *parts: str) -> str:
    return graph.node("Concat", *parts, axis=op.axis)


def pad(graph: Graph, step: Step, op: movement.Pad, x: str) -> str:
    widths = graph.integers(np.transpose(op.widths).ravel())  # all the befores, then the afters
    value = np.full((), op.value, step.value.dtype)
    return graph.node("Pad", x, widths, graph.constant(value, like=x))


def index(graph: Graph, step: Step, op: movement.Index, x: str) -> str:
    """First the slices, then the new axes, then the integers and arrays."""
    rank = step.inputs[0].rank
    step.varies(lambda value: value.op.key)  # refuses a key that was read out of the input
    step.fixed(lambda value: [type(part) for part in _plain_key(value.op, rank)])
    key = _plain_key(op, rank)
    if any(isinstance(part, np.ndarray) and part.dtype == bool for part in key):
        step.refuse("a single True or False as an index has no ONNX rule. Use None for a new axis")

    def part_at(place: int) -> Callable[[Any], Any]:
        return lambda value: _plain_key(value.op, rank)[place]

    old_places = [place for place, part in enumerate(key) if part is not None]
    for axis, place in enumerate(old_places):
        if isinstance(key[place], slice):
            x = _slice(graph, step, x, axis, part_at(place))
    if new_places := [place for place, part in enumerate(key) if part is None]:
        x = graph.node("Unsqueeze", x, graph.integers(new_places))

    # Now `x` has one axis for each part of the key.
    picked = [place for place in old_places if not isinstance(key[place], slice)]
    if all(isinstance(key[place], int) for place in picked):
        for place in reversed(picked):
            x = graph.node("Gather", x, graph.scalar(step.number(part_at(place))), axis=place)
        return x
    arrays = [step.fixed(part_at(place)) for place in picked]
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
    order = list(range(points.ndim - 1, step.rank))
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


def _slice(graph: Graph, step: Step, x: str, axis: int, read: Callable[[Any], slice]) -> str:
    stride = operator.index(step.fixed(lambda value: read(value).step) or 1)

    def cut(x: str, start: int | Formula, stop: int | Formula, stride: int) -> str:
        if (start, stop, stride) == (0, _END, 1):
            return x
        return graph.node("Slice", x, *(graph.integers([n]) for n in (start, stop, axis, stride)))

    def bound(name: str, default: int) -> int | Formula:
        def read_bound(value: Any) -> int:
            if (given := getattr(read(value), name)) is None:
                return default
            return operator.index(given) if stride > 0 else -1 - operator.index(given)

        return step.number(read_bound)

    # ONNX clips a backward slice in its own way. So reverse the axis, and mirror the bounds.
    if stride < 0:
        x = cut(x, -1, -_END, -1)
    numbers = bound("start", 0), bound("stop", _END), abs(stride)

    source = step.inputs[0]
    longest = max(version.shape[axis] for version in source.versions)
    reaches_far = any(isinstance(n, int) and longest <= abs(n) < _END for n in numbers)
    if reaches_far and axis in source.free_axes():
        step.refuse(
            "it slices the batch further out than the traced batches reach, so a larger batch "
            "may run other ops. Export with an example that is longer than the slice"
        )
    return cut(x, *numbers)


RULES: dict[type, Callable[..., str]] = {
    movement.Reshape: reshape,
    movement.Transpose: transpose,
    movement.BroadcastTo: broadcast_to,
    movement.Concatenate: concatenate,
    movement.Pad: pad,
    movement.Index: index,
}
FOLLOW_FREE_AXES = {movement.Reshape, movement.BroadcastTo, movement.Index}

"""Rules for upsampling, interpolation and adaptive averages.

Where no native node reads the elements that we read, the op's taps go into the file as they are.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minidl.core import resampling
from minidl.core.ops.pooling import AdaptiveAvgPool, Interpolate, Upsample
from minidl.core.resampling import Taps
from minidl.export.alignment import Aligned, length_of
from minidl.export.graph import Graph
from minidl.export.rules.windows import divide_sums

_NEAREST = {
    "mode": "nearest",
    "nearest_mode": "floor",
    "coordinate_transformation_mode": "asymmetric",
}


def resize(graph: Graph, aligned: Aligned, op: Upsample | Interpolate, x: str) -> str:
    ops = [value.op for value in aligned.versions]
    factors = {other.window.kernel_size if type(other) is Upsample else () for other in ops}
    if len(factors) == 1 and isinstance(op, Upsample) and graph.is_float(x):
        scales = graph.constant([1, 1, *op.window.kernel_size], like=x)  # right for any size
        return graph.node("Resize", x, "", scales, **_NEAREST)
    if aligned.has_free_size and aligned.varies(lambda value: value.op):
        return _resize_freely(graph, aligned, x)
    aligned.fixed(lambda value: value.op)
    if isinstance(op, Interpolate):
        return _interpolate(graph, op, x)
    tables = [resampling.nearest(axis.windows, axis.size, None) for axis in op.window.axes]
    return _weighted_sums(graph, x, tables)


def _interpolate(graph: Graph, op: Interpolate, x: str) -> str:
    old, new = np.array([(table.size, len(table.indices)) for table in op.taps]).T
    if op.mode == "nearest":
        is_native = graph.is_float(x) and all(map(_survives_float32, op.taps))
    else:
        # Given sizes, Resize scales by `new / old`. A factor that was rounded down is another one.
        is_native = op.align_corners or op.factors is None or bool(all(old * op.factors == new))
    if not is_native or (op.mode == "cubic" and len(op.taps) != 2):
        return _weighted_sums(graph, x, op.taps)
    return _resize_to(graph, op, x, new)


def _resize_to(graph: Graph, op: Interpolate, x: str, size: Iterable[Any]) -> str:
    corners = "align_corners" if op.align_corners else "half_pixel"
    blend = {"mode": op.mode, "coordinate_transformation_mode": corners}
    sizes = graph.node("Concat", graph.node("Shape", x, end=2), graph.integers(size), axis=0)
    return graph.node("Resize", x, "", "", sizes, **(_NEAREST if op.mode == "nearest" else blend))


def _resize_freely(graph: Graph, aligned: Aligned, x: str) -> str:
    """For a free image size, at which only the result's size is known."""
    blends = [value.op for value in aligned.versions if isinstance(value.op, Interpolate)]
    if any(factor % 1 for op in blends for factor in op.factors or ()):
        aligned.refuse("with free_size, a scale_factor must be a whole number. Or pass a size")
    size = [aligned.number(length_of(axis)) for axis in range(2, aligned.rank)]
    if aligned.fixed(lambda value: getattr(value.op, "mode", "nearest")) != "nearest":
        aligned.fixed(lambda value: value.op.align_corners)
        return _resize_to(graph, blends[0], x, size)
    for axis, new in enumerate(size, start=2):  # in integers, as float32 would round
        outputs = graph.node("Range", graph.scalar(0), graph.scalar(new), graph.scalar(1))
        edges = graph.node("Mul", outputs, graph.node("Shape", x, start=axis, end=axis + 1))
        x = graph.node("Gather", x, graph.node("Div", edges, graph.scalar(new)), axis=axis)
    return x


def _survives_float32(table: Taps) -> bool:
    """Whether Resize, which divides positions by a float32 scale, picks our nearest pixels."""
    positions = np.arange(len(table.indices), dtype=np.float32)
    scale = np.float32(len(table.indices)) / np.float32(table.size)
    return np.array_equal(np.floor(positions / scale), table.indices[:, 0])


def adaptive_avg_pool(graph: Graph, aligned: Aligned, op: AdaptiveAvgPool, x: str) -> str:
    if graph.is_float(x) and aligned.has_free_size and all(len(t.indices) == 1 for t in op.taps):
        return graph.node("GlobalAveragePool", x)
    if graph.is_float(x) and all(table.size % len(table.indices) == 0 for table in op.taps):
        kernel = [table.size // len(table.indices) for table in op.taps]
        return graph.node("AveragePool", x, kernel_shape=kernel, strides=kernel)
    sums = _weighted_sums(graph, x, op.taps)
    return divide_sums(graph, aligned, sums, op.backend.to_host(op.counts()))


def _weighted_sums(graph: Graph, x: str, tables: Sequence[Taps]) -> str:
    for axis, table in enumerate(tables, start=2):
        if table.weights.shape[1] == 1:  # a lone tap has the weight one
            x = graph.node("Gather", x, graph.constant(table.indices[:, 0]), axis=axis)
            continue
        trailing = [1] * (len(tables) + 1 - axis)
        weights = graph.constant(table.weights.reshape(*table.weights.shape, *trailing), like=x)
        elements = graph.node("Gather", x, graph.constant(table.indices), axis=axis)
        x = graph.reduce("Sum", graph.node("Mul", elements, weights), [axis + 1])
    return x


RULES: dict[type, Callable[..., str]] = {
    Upsample: resize,
    Interpolate: resize,
    AdaptiveAvgPool: adaptive_avg_pool,
}

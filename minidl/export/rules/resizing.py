"""Rules for upsampling, interpolation and adaptive averages.

Where no native node reads the elements that we read, the op's taps go into the file as they are.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minidl.core import resampling
from minidl.core.ops import pooling
from minidl.core.resampling import Taps
from minidl.export.graph import Graph
from minidl.export.rules.windows import divide_sums
from minidl.export.steps import Step, length_of

_NEAREST = {
    "mode": "nearest",
    "nearest_mode": "floor",
    "coordinate_transformation_mode": "asymmetric",
}


def resize(graph: Graph, step: Step, op: pooling.Upsample | pooling.Interpolate, x: str) -> str:
    if step.has_free_size and step.varies(lambda value: value.op):
        return _resize_freely(graph, step, x)
    step.fixed(lambda value: value.op)
    if isinstance(op, pooling.Interpolate):
        return _interpolate(graph, op, x)
    if graph.is_float(x):
        scales = graph.constant([1, 1, *op.window.kernel_size], like=x)
        return graph.node("Resize", x, "", scales, **_NEAREST)
    tables = [resampling.nearest(axis.windows, axis.size, None) for axis in op.window.axes]
    return _weighted_sums(graph, x, tables)


def _interpolate(graph: Graph, op: pooling.Interpolate, x: str) -> str:
    old, new = np.array([(table.size, len(table.indices)) for table in op.taps]).T
    if op.mode == "nearest":
        is_native = graph.is_float(x) and all(map(_survives_float32, op.taps))
    else:
        # Given sizes, Resize scales by `new / old`. A factor that was rounded down is another one.
        is_native = op.align_corners or op.factors is None or bool(all(old * op.factors == new))
    if not is_native or (op.mode == "cubic" and len(op.taps) != 2):
        return _weighted_sums(graph, x, op.taps)
    return _resize_to(graph, op, x, new)


def _resize_to(graph: Graph, op: pooling.Interpolate, x: str, size: Iterable[Any]) -> str:
    corners = "align_corners" if op.align_corners else "half_pixel"
    blend = {"mode": op.mode, "coordinate_transformation_mode": corners}
    sizes = graph.node("Concat", graph.node("Shape", x, end=2), graph.integers(size), axis=0)
    return graph.node("Resize", x, "", "", sizes, **(_NEAREST if op.mode == "nearest" else blend))


def _resize_freely(graph: Graph, step: Step, x: str) -> str:
    """For a free image size, at which only the result's size is known, as a formula."""
    ops = [value.op for value in step.versions]
    if all(isinstance(op, pooling.Upsample) for op in ops) and graph.is_float(x):
        factors = {op.window.kernel_size for op in ops if isinstance(op, pooling.Upsample)}
        if len(factors) == 1:
            scales = graph.constant([1, 1, *factors.pop()], like=x)
            return graph.node("Resize", x, "", scales, **_NEAREST)
    blends = [op for op in ops if isinstance(op, pooling.Interpolate)]
    if any(factor % 1 for op in blends for factor in op.factors or ()):
        step.refuse("with free_size, a scale_factor must be a whole number. Or pass a size")
    size = [step.number(length_of(axis)) for axis in range(2, step.rank)]
    if step.fixed(lambda value: getattr(value.op, "mode", "nearest")) != "nearest":
        step.fixed(lambda value: value.op.align_corners)
        return _resize_to(graph, blends[0], x, size)
    for axis, new in enumerate(size, start=2):  # `taps.nearest`, which float32 would get wrong
        outputs = graph.node("Range", graph.scalar(0), graph.scalar(new), graph.scalar(1))
        edges = graph.node("Mul", outputs, graph.node("Shape", x, start=axis, end=axis + 1))
        x = graph.node("Gather", x, graph.node("Div", edges, graph.scalar(new)), axis=axis)
    return x


def _survives_float32(table: Taps) -> bool:
    """Whether Resize, which divides positions by a float32 scale, picks our nearest pixels."""
    positions = np.arange(len(table.indices), dtype=np.float32)
    scale = np.float32(len(table.indices)) / np.float32(table.size)
    return np.array_equal(np.floor(positions / scale), table.indices[:, 0])


def adaptive_avg_pool(graph: Graph, step: Step, op: pooling.AdaptiveAvgPool, x: str) -> str:
    if graph.is_float(x) and step.has_free_size and all(len(t.indices) == 1 for t in op.taps):
        return graph.node("GlobalAveragePool", x)
    if graph.is_float(x) and all(table.size % len(table.indices) == 0 for table in op.taps):
        kernel = [table.size // len(table.indices) for table in op.taps]
        return graph.node("AveragePool", x, kernel_shape=kernel, strides=kernel)
    sums = _weighted_sums(graph, x, op.taps)
    return divide_sums(graph, step, sums, op.backend.to_host(op.counts()))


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
    pooling.Upsample: resize,
    pooling.Interpolate: resize,
    pooling.AdaptiveAvgPool: adaptive_avg_pool,
}
FOLLOW_FREE_AXES = {pooling.Upsample, pooling.Interpolate}

"""Rules for upsampling, interpolation and adaptive averages.

Where no native node reads the elements that we read, the op's taps go into the file as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl import taps
from minidl.export.graph import Graph
from minidl.export.rules.windows import divide_sums
from minidl.export.steps import Step
from minidl.ops import pooling
from minidl.taps import Taps

_NEAREST = {
    "mode": "nearest",
    "nearest_mode": "floor",
    "coordinate_transformation_mode": "asymmetric",
}


def upsample(graph: Graph, step: Step, op: pooling.Upsample, x: str) -> str:
    if graph.is_float(x):
        scales = graph.constant([1, 1, *op.window.kernel_size], like=x)
        return graph.node("Resize", x, "", scales, **_NEAREST)
    tables = [taps.nearest(axis.windows, axis.size, None) for axis in op.window.axes]
    return _weighted_sums(graph, x, tables)


def interpolate(graph: Graph, step: Step, op: pooling.Interpolate, x: str) -> str:
    old, new = np.array([(table.size, len(table.indices)) for table in op.taps]).T
    attributes: dict[str, Any] = _NEAREST
    if op.mode == "nearest":
        is_native = graph.is_float(x) and all(map(_survives_float32, op.taps))
    else:
        corners = "align_corners" if op.align_corners else "half_pixel"
        attributes = {"mode": "linear", "coordinate_transformation_mode": corners}
        # Given sizes, Resize scales by `new / old`. A factor that was rounded down is another one.
        is_native = op.align_corners or op.factors is None or bool(all(old * op.factors == new))
    if not is_native:
        return _weighted_sums(graph, x, op.taps)
    sizes = graph.node("Concat", graph.node("Shape", x, end=2), graph.integers(new), axis=0)
    return graph.node("Resize", x, "", "", sizes, **attributes)


def _survives_float32(table: Taps) -> bool:
    """Whether Resize, which divides positions by a float32 scale, picks our nearest pixels."""
    positions = np.arange(len(table.indices), dtype=np.float32)
    scale = np.float32(len(table.indices)) / np.float32(table.size)
    return np.array_equal(np.floor(positions / scale), table.indices[:, 0])


def adaptive_avg_pool(graph: Graph, step: Step, op: pooling.AdaptiveAvgPool, x: str) -> str:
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
    pooling.Upsample: upsample,
    pooling.Interpolate: interpolate,
    pooling.AdaptiveAvgPool: adaptive_avg_pool,
}

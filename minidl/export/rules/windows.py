"""Rules for convolution, pooling and resizing.

A Window has already turned "same" and `ceil_mode` into plain margins, so no node needs `auto_pad`
or `ceil_mode`, on which runtimes disagree. What ONNX's pooling lacks is built as in the textbook
backend: gather each window into a column, then reduce the columns. Where no native node
resizes from the elements that we read, the op's taps go into the file as they are.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from minidl.backend.base import Backend
from minidl.core import Shape, resampling
from minidl.core.ops import convolution, pooling
from minidl.core.ops.convolution import ConvTranspose
from minidl.core.ops.pooling import AdaptiveAvgPool, Interpolate, Upsample
from minidl.core.window import Axis, Pairs, Window, span
from minidl.export.alignment import Aligned, length_of
from minidl.export.graph import Graph

_NEAREST = {
    "mode": "nearest",
    "nearest_mode": "floor",
    "coordinate_transformation_mode": "asymmetric",
}


def conv(graph: Graph, aligned: Aligned, op: convolution.Conv, *inputs: str) -> str:
    return graph.node("Conv", *inputs, group=op.groups, **_geometry(op.window, op.window.padding))


def conv_transpose(graph: Graph, aligned: Aligned, op: ConvTranspose, y: str, weight: str) -> str:
    window = op.window
    # ONNX Runtime wants an output_padding below the stride. Zeros after `y` make up the rest.
    zeros = [_unstamped(axis) // axis.stride for axis in window.axes]
    if any(zeros):
        y = graph.pad(y, [(0, after) for after in (0, 0, *zeros)])
        window = replace(window, output_size=tuple(map(operator.add, window.output_size, zeros)))
    geometry = _geometry(window, window.margins)
    extra = [_unstamped(axis) for axis in window.axes]
    return graph.node("ConvTranspose", y, weight, group=op.groups, output_padding=extra, **geometry)


def _unstamped(axis: Axis) -> int:
    """How many elements at the end of the image lie beyond the last window."""
    end = (axis.windows - 1) * axis.stride + span(axis.kernel, axis.dilation) - axis.before
    return max(0, axis.size - end)


def im2col(graph: Graph, aligned: Aligned, op: convolution.Im2Col, x: str) -> str:
    fill = np.full((), op.pad_value, aligned.value.dtype)
    return _gather(graph, x, op.window.input_size, _positions(op.window), fill)


def col2im(graph: Graph, aligned: Aligned, op: convolution.Col2Im, cols: str) -> str:
    """Each image pixel gathers what every kernel offset put on it."""
    window = op.window
    size = (window.cells, *window.output_size)
    numbers = np.arange(math.prod(size)).reshape(size)
    sources = np.full((window.cells, *window.input_size), -1)
    for offset, (windows, positions) in enumerate(window.overlaps):
        sources[offset][positions] = numbers[offset][windows]
    return graph.reduce("Sum", _gather(graph, cols, size, sources, 0), [2])


def max_pool(graph: Graph, aligned: Aligned, op: pooling.MaxPool, x: str) -> str:
    if _has_native_pool(graph, x, op.window):
        return graph.node("MaxPool", x, **_geometry(op.window, _pads(aligned, op.window)))
    cols = _gather(graph, x, op.window.input_size, _real_positions(op.window), 0)
    return graph.reduce("Max", cols, [2])


def max_pool_indices(graph: Graph, aligned: Aligned, op: pooling.MaxPoolIndices, x: str) -> str:
    """The first maximum is the one with the lowest position."""
    positions = _real_positions(op.window)
    cols = _gather(graph, x, op.window.input_size, positions, 0)
    is_less = graph.node("Less", cols, graph.reduce("Max", cols, [2], keepdims=True))
    last = graph.constant(positions.max(axis=0))
    return graph.reduce("Min", graph.node("Where", is_less, last, graph.constant(positions)), [2])


def avg_pool(graph: Graph, aligned: Aligned, op: pooling.AvgPool, x: str) -> str:
    window, counts = op.window, op.backend.to_host(op.counts())
    if not _has_native_pool(graph, x, window):
        cols = _gather(graph, x, window.input_size, _positions(window), 0)
        return _divide_sums(graph, aligned, graph.reduce("Sum", cols, [2]), counts)
    geometry = _geometry(window, _pads(aligned, window))
    if op.exclusive and op.divisor is None:
        return graph.node("AveragePool", x, **geometry)
    y = graph.node("AveragePool", x, count_include_pad=1, **geometry)  # divides by all the elements
    if (counts == window.cells).all():
        return y
    return graph.node("Mul", y, graph.constant(window.cells / counts))


def _divide_sums(graph: Graph, aligned: Aligned, sums: str, counts: NDArray[Any]) -> str:
    """Averages from sums. Integers round half to even and saturate, as the op's do."""
    divisor = graph.constant(counts, like=sums)
    if graph.is_float(sums):
        return graph.node("Div", sums, divisor)
    remainder = graph.node("Mod", sums, divisor)
    quotient = graph.node("Div", graph.node("Sub", sums, remainder), divisor)
    is_odd = graph.node("Mod", quotient, graph.scalar(2))
    excess = graph.node("Add", graph.node("Add", remainder, remainder), is_odd)
    rounded = graph.node("Add", quotient, graph.widen(graph.node("Greater", excess, divisor)))
    if aligned.value.dtype.itemsize == 8:
        return rounded
    limits = np.iinfo(aligned.value.dtype)
    return graph.node("Clip", rounded, graph.scalar(limits.min), graph.scalar(limits.max))


def _geometry(window: Window, pads: Pairs) -> dict[str, Any]:
    return {
        "kernel_shape": window.kernel_size,
        "strides": window.stride,
        "dilations": window.dilation,
        "pads": [before for before, _ in pads] + [after for _, after in pads],
    }


def _pads(aligned: Aligned, window: Window) -> Pairs:
    """How far the windows reach depends on the image's size. The given padding does not."""
    pairs = zip(window.margins, window.padding, strict=True)
    widest = tuple((before, max(after, given)) for (before, after), (_, given) in pairs)
    return widest if aligned.has_free_size else window.margins


def _has_native_pool(graph: Graph, x: str, window: Window) -> bool:
    """ONNX Runtime pools floats, with less padding than the kernel has elements."""
    pairs = zip(window.margins, window.kernel_size, strict=True)
    return graph.is_float(x) and all(max(margins) < kernel for margins, kernel in pairs)


def _positions(window: Window) -> NDArray[Any]:
    """`(elements, *output_size)`: the flat position of each offset, or -1 for padding."""
    image = np.arange(math.prod(window.input_size)).reshape(1, 1, *window.input_size)
    return cast(NDArray[Any], Backend().im2col(image, window, -1)[0, 0])


def _real_positions(window: Window) -> NDArray[Any]:
    """The same with padding replaced by a real pixel of its window, which changes no maximum."""
    positions = _positions(window)
    return np.where(positions < 0, positions.max(axis=0), positions)


def _gather(graph: Graph, x: str, size: Shape, positions: NDArray[Any], fill: Any) -> str:
    """From `(N, C, *size)`, the elements at flat `positions`, with `fill` for -1."""
    flat = graph.node("Reshape", x, graph.integers([0, 0, math.prod(size)]))  # 0 keeps a length
    if (positions < 0).any():
        flat = graph.pad(flat, [(0, 0), (0, 0), (0, 1)], fill)
    return graph.node("Gather", flat, graph.constant(positions), axis=2)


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


def _survives_float32(table: resampling.Taps) -> bool:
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
    return _divide_sums(graph, aligned, sums, op.backend.to_host(op.counts()))


def _weighted_sums(graph: Graph, x: str, tables: Sequence[resampling.Taps]) -> str:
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
    convolution.Conv: conv,
    ConvTranspose: conv_transpose,
    convolution.Im2Col: im2col,
    convolution.Col2Im: col2im,
    pooling.MaxPool: max_pool,
    pooling.MaxPoolIndices: max_pool_indices,
    pooling.AvgPool: avg_pool,
    AdaptiveAvgPool: adaptive_avg_pool,
    Upsample: resize,
    Interpolate: resize,
}

"""Rules for convolution and pooling.

A Window has already turned "same" and `ceil_mode` into plain margins, so no node needs `auto_pad`
or `ceil_mode`, on which runtimes disagree. What ONNX's pooling lacks is built as in the textbook
backend: gather each window into a column, then reduce the columns.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.backend.base import Backend
from minidl.core.ops import convolution, pooling
from minidl.core.shapes import Shape
from minidl.core.window import Axis, Pairs, Window, span
from minidl.export.alignment import Aligned
from minidl.export.graph import Graph


def conv(graph: Graph, aligned: Aligned, op: convolution.Conv, *inputs: str) -> str:
    return graph.node("Conv", *inputs, group=op.groups, **_geometry(op.window, op.window.padding))


def conv_transpose(
    graph: Graph, aligned: Aligned, op: convolution.ConvTranspose, y: str, weight: str
) -> str:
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
        return divide_sums(graph, aligned, graph.reduce("Sum", cols, [2]), counts)
    geometry = _geometry(window, _pads(aligned, window))
    if op.exclusive and op.divisor is None:
        return graph.node("AveragePool", x, **geometry)
    y = graph.node("AveragePool", x, count_include_pad=1, **geometry)  # divides by all the elements
    if (counts == window.cells).all():
        return y
    return graph.node("Mul", y, graph.constant(window.cells / counts))


def divide_sums(graph: Graph, aligned: Aligned, sums: str, counts: NDArray[Any]) -> str:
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
    positions: NDArray[Any] = Backend().im2col(image, window, -1)[0, 0]
    return positions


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


RULES: dict[type, Callable[..., str]] = {
    convolution.Conv: conv,
    convolution.ConvTranspose: conv_transpose,
    convolution.Im2Col: im2col,
    convolution.Col2Im: col2im,
    pooling.MaxPool: max_pool,
    pooling.MaxPoolIndices: max_pool_indices,
    pooling.AvgPool: avg_pool,
}

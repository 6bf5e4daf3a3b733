"""From a model to its ONNX file: probe it, turn each op into nodes, and write."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl._support.extras import require
from minidl._support.files import atomic_write
from minidl.compiler.tracer import Value, equal
from minidl.core import Operand, Shape, Tensor
from minidl.export import probing
from minidl.export.alignment import Aligned, align
from minidl.export.graph import Dimensions, Graph
from minidl.export.rules import translate
from minidl.nn import Module
from minidl.nn.functional.checks import is_channels_last


def to_onnx(
    model: Module,
    example_input: Operand | tuple[Operand, ...],
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    free_size: bool = False,
    data_format: str = "NCHW",
) -> None:
    """Write `model`'s inference pass to `path` as ONNX, in float32 and for any batch size.

    `example_input` is `(N, ...)`, or a tuple of such for a model with several arguments. It fixes
    every axis but the first. With `free_size`, the height and the width of images in `data_format`
    are free too. The model and the random state are left as they were. What cannot be exported
    raises an `ExportError` that names it, and `path` is left alone.
    """
    if not isinstance(model, Module):
        raise TypeError(f"to_onnx: expected a Module, got {type(model).__name__}")
    metadata = metadata or {}
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError(f"to_onnx: metadata must map strings to strings, got {metadata!r}")
    require("onnx", "onnx", "ONNX export")
    example = _named_inputs(model, example_input)
    spatial_axes = _spatial_axes(example, data_format) if free_size else ()

    with np.errstate(all="ignore"):  # probes may overflow a model
        graph = _build(*align(probing.probe(model, example, spatial_axes)))
        probing.check_without_gradients(model, example)
    content = graph.serialize(type(model).__name__, metadata)
    with atomic_write(path) as file:
        file.write(content)


def _named_inputs(model: Module, example: Any) -> dict[str, Tensor]:
    """The example as Tensors. Plain arrays take the weights' device, and floats their dtype."""
    given = example if isinstance(example, tuple) else (example,)
    weight = next(iter(model.parameters()), None)
    inputs = {}
    for index, x in enumerate(given):
        if not isinstance(x, Tensor):
            x = Tensor(x, device=None if weight is None else weight.device)
            if weight is not None and x.dtype.kind == weight.dtype.kind == "f":
                x = x.astype(weight.dtype)
        inputs["input" if len(given) == 1 else f"input.{index}"] = x
    shapes = [x.shape for x in inputs.values()]
    if len({shape[:1] for shape in shapes}) != 1 or any(not s or 0 in s for s in shapes):
        raise ValueError(
            "to_onnx: example_input must be a batch (N, ...) that is not empty, or a tuple of "
            f"batches with one N, such as minidl.zeros(1, 1, 28, 28). Got shapes {shapes}"
        )
    return inputs


def _spatial_axes(example: dict[str, Tensor], data_format: str) -> Shape:
    axes = (1, 2) if is_channels_last("to_onnx", data_format) else (2, 3)
    if len({tuple(x.shape[i] for i in axes) for x in example.values() if x.ndim == 4}) != 1:
        raise ValueError(
            "to_onnx: free_size needs images with four axes, all of one height and width. "
            f"Got shapes {[x.shape for x in example.values()]}"
        )
    return axes


def _build(values: list[Aligned], outputs: dict[str, Aligned]) -> Graph:
    graph = Graph([*outputs, *(aligned.value.name for aligned in values if aligned.value.name)])
    names = graph.names
    for aligned in values:
        value = aligned.value
        if value.op is not None:
            result = translate(graph, aligned, [graph.widen(names[x]) for x in aligned.inputs])
            names[aligned] = graph.cast(result, value.dtype)  # narrow integers wrap, as ours do
        elif value.array is not None:
            is_free = value.name not in outputs and value.name not in graph.dtypes
            names[aligned] = _constant(graph, aligned, value.name if is_free else "")
        else:
            names[aligned] = graph.input(value.name, value.dtype, _dimensions(aligned))
    for name, aligned in outputs.items():
        graph.output(name, names[aligned], _dimensions(aligned))
    return graph


def _constant(graph: Graph, aligned: Aligned, name: str) -> str:
    """A weight or a constant. It may count the batch, as a mean does, or repeat along it."""
    if not aligned.varies(lambda value: value.array):
        return graph.constant(np.asarray(aligned.value.array), name=name)
    dtype = aligned.value.dtype
    if aligned.rank == 0:
        return graph.cast(graph.scalar(aligned.number(lambda value: value.array)), dtype)

    first = [slice(1 if axis in aligned.free_axes() else None) for axis in range(aligned.rank)]

    def repeated_part(value: Value) -> NDArray[Any]:
        assert value.array is not None
        part = value.array[*first]
        if not equal(np.broadcast_to(part, value.shape), value.array):
            aligned.refuse("it has a different row for each sample, and no op made it of the input")
        return part

    part = graph.widen(graph.constant(aligned.fixed(repeated_part)))
    return graph.cast(graph.node("Expand", part, graph.integers(aligned.shape())), dtype)


def _dimensions(aligned: Aligned) -> Dimensions:
    dimensions: list[int | str | None] = list(aligned.value.shape)
    free = dict(zip(zip(*aligned.sizes, strict=True), ("batch", "height", "width"), strict=False))
    for axis in aligned.free_axes():
        dimensions[axis] = free.get(aligned.lengths_of(axis))
    return dimensions

"""Receptive fields: how much of the image one element of a result can depend on.

Each element of each tensor gets a box in the image that entered the first window op. A box is kept
as `(last, -first)` for each spatial axis, so the box around several boxes is their maximum. A
tensor's boxes are an array `(2 * rank, *shape)`, with length one on each axis along which they are
the same.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl.compiler.tracer import Value
from minidl.core import Op, Shape, Taps, Tensor, Window, is_device_array
from minidl.core.ops import arithmetic, convolution, movement, normalization, pooling, reduction

Boxes: TypeAlias = NDArray[np.float32]

_EMPTY = -np.inf  # the box of an element that depends on no element of the image, such as padding
_UNKNOWN = np.inf  # it wins every maximum, so it spreads to all that depends on it

_GATHERS = convolution.Conv, pooling.MaxPool, pooling.MaxPoolIndices, pooling.AvgPool
_SCATTERS = convolution.ConvTranspose, pooling.SumPoolGrad
_MIXES_CHANNELS = convolution.Conv, convolution.ConvTranspose


def receptive_fields(results: Sequence[Value]) -> dict[Value, Shape | None]:
    """Each op's widest box along each spatial axis: None if unknown, absent before a window op."""
    boxes: dict[Value, Boxes] = {}
    fields: dict[Value, Shape | None] = {}
    for y in results:
        assert y.op is not None
        if isinstance(y.op, (*_GATHERS, *_SCATTERS, pooling.Resample)) and y.inputs[0] not in boxes:
            boxes[y.inputs[0]] = _own_elements(y.inputs[0].shape)
        known = [len(boxes[x]) for x in y.inputs if x in boxes]
        if not known:
            continue
        planes, made = known[0], None
        if len(set(known)) == 1:  # not so if a sound meets an image
            empty = np.float32(_EMPTY)
            inputs = [np.broadcast_to(boxes.get(x, empty), (planes, *x.shape)) for x in y.inputs]
            made = _after(y.op, inputs, y.shape)
        if made is None:
            made = np.full((planes, *[1] * len(y.shape)), _UNKNOWN, np.float32)
        boxes[y] = made = _compact(made)
        widths = [width.max(initial=0) for width in made[0::2] + made[1::2] + 1]
        fields[y] = None if (made == _UNKNOWN).any() else tuple(map(int, widths))
    return fields


def _own_elements(shape: Shape) -> Boxes:
    positions = np.indices(shape[2:], np.float32)[:, None, None]  # (rank, 1, 1, *size)
    return np.stack([side for position in positions for side in (position, -position)])


def _after(op: Op, inputs: list[Boxes], shape: Shape) -> Boxes | None:
    """The boxes of `op`'s result, or None if nothing is known about the op."""
    x = inputs[0]
    if isinstance(op, _MIXES_CHANNELS):
        x = _around(_compact(x), [1])
    if isinstance(op, (*_GATHERS, *_SCATTERS)):
        return _slide(_compact(x), op.window, backwards=isinstance(op, _SCATTERS))
    match op:
        case pooling.Resample():
            return _resample(_compact(x), op.taps)
        case movement.Reshape():
            return x.reshape(len(x), *shape)
        case movement.Transpose():
            return x.transpose(0, *[axis + 1 for axis in op.axes])
        case movement.Index():
            key = [Tensor.wrap(k).numpy() if is_device_array(k) else k for k in op.key]
            return np.stack([plane[*key] for plane in x])
        case movement.Pad():
            return np.pad(x, [(0, 0), *op.widths], constant_values=_EMPTY)
        case movement.Concatenate():
            return np.concatenate(inputs, op.axis + 1)
        case reduction.Sum() | reduction.Extreme():
            return _around(x, op.axes).reshape(len(x), *shape)
        case reduction.ArgExtreme():
            return _around(x, [op.axis]).reshape(len(x), *shape)
        case reduction.Softmax() | reduction.LogSoftmax():
            return _around(x, [op.axis])
        case reduction.CumSum() | reduction.CumProd():
            return np.maximum.accumulate(x, op.axis + 1)
        case movement.ArgSort() | movement.Take() | movement.Put():  # any element may go anywhere
            return _merge([_around(boxes, [op.axis]) for boxes in inputs], shape)
        case normalization.GroupNorm():
            return _around(x, range(1, len(shape)))
        case arithmetic.Linear():
            return _merge([_around(x, [1]), _around(inputs[1], [1]).swapaxes(1, 2)], shape)
        case arithmetic.MatMul():
            b = inputs[1]
            return _merge([_around(x, [x.ndim - 2]), _around(b, [b.ndim - 3])], shape)
        case normalization.BatchNorm() | normalization.FixedBatchNorm():
            return x  # the statistics count as constants, as they are at inference
    if op.is_elementwise:
        return _merge(inputs, shape)
    return None


def _around(boxes: Boxes, axes: Sequence[int]) -> Boxes:
    """One box around all those along the tensor's `axes`, which stay with length one."""
    past_planes = tuple(axis + 1 for axis in axes)
    return np.asarray(boxes.max(past_planes, keepdims=True, initial=_EMPTY))


def _merge(inputs: list[Boxes], shape: Shape) -> Boxes:
    """The boxes of an op that broadcasts its inputs to `shape`."""
    merged: Any = np.float32(_EMPTY)
    for boxes in map(_compact, inputs):
        new_axes = range(1, len(shape) + 2 - boxes.ndim)
        merged = np.maximum(merged, np.expand_dims(boxes, tuple(new_axes)))
    return np.asarray(merged)


def _slide(boxes: Boxes, window: Window, backwards: bool) -> Boxes:
    """Each window takes in its elements' boxes; `backwards`, each element takes in its windows'."""
    old, new = window.input_size, window.output_size
    old, new = (new, old) if backwards else (old, new)
    seen: Any = np.broadcast_to(boxes, boxes.shape[:3] + old)
    made: Any = np.full(boxes.shape[:3] + new, _EMPTY, np.float32)
    for windows, positions in window.overlaps:
        source, target = (windows, positions) if backwards else (positions, windows)
        made[..., *target] = np.maximum(made[..., *target], seen[..., *source])
    return np.asarray(made)


def _resample(boxes: Boxes, tables: Sequence[Taps]) -> Boxes:
    boxes = np.broadcast_to(boxes, boxes.shape[:3] + tuple(taps.size for taps in tables))
    for axis, taps in enumerate(tables, start=3):
        read = np.moveaxis(boxes, axis, -1)[..., taps.indices]  # (..., output size, taps)
        boxes = np.moveaxis(read.max(-1, where=taps.weights != 0, initial=_EMPTY), -1, axis)
    return boxes


def _compact(boxes: Boxes) -> Boxes:
    """`boxes` with length one on each axis along which they are all the same."""
    for axis in range(1, boxes.ndim):
        first = boxes[*[slice(None)] * axis, :1]
        if boxes.strides[axis] == 0 or (boxes == first).all():
            boxes = first
    return boxes.copy()  # a view would keep the large array alive

"""Layers that join and split axes."""

import math
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from minidl.nn.module import Layer
from minidl.shapes import Shape, as_shape
from minidl.tensor import Operand, Tensor, as_tensor


class _Reshaping(Layer):
    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        return x.reshape(self.output_shape(x.shape))


class Flatten(_Reshaping):
    """Joins the axes from `start_axis` to `end_axis`: by default `(N, ...)` to `(N, features)`."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        shape = tuple(input_shape)
        start = normalize_axis_index(self.start_axis, len(shape), "Flatten")
        stop = normalize_axis_index(self.end_axis, len(shape), "Flatten") + 1
        if start >= stop:
            raise ValueError(f"{self}: start_axis comes after end_axis in shape {shape}")
        return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class Unflatten(_Reshaping):
    """Splits `axis` into `unflattened_size`, of which one length may be -1.

    >>> nn.Unflatten(1, (8, 7, 7)).output_shape((64, 392))
    (64, 8, 7, 7)
    """

    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        self.axis, self.unflattened_size = axis, list(as_shape((unflattened_size,)))

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        shape, sizes = tuple(input_shape), list(self.unflattened_size)
        axis = normalize_axis_index(self.axis, len(shape), "Unflatten")
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = shape[axis] // -math.prod(sizes)
        if math.prod(sizes) != shape[axis] or min(sizes, default=-1) < 0:
            raise ValueError(f"{self}: cannot split the length {shape[axis]} of shape {shape}")
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

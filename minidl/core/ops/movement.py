"""Ops that move or pick elements without changing them. Each gradient moves them back."""

from __future__ import annotations

import itertools
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core.engine import Op
from minidl.core.kernels import Array
from minidl.core.shapes import Shape
from minidl.core.window import Pairs

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


@dataclass(eq=False)
class Reshape(Op):
    saves = "shapes"
    shape: Shape

    def forward(self, x: Array) -> Array:
        return self.backend.reshape(x, self.shape)

    def backward(self, grad: Tensor, input_shape: Shape) -> Tensor:
        return grad.reshape(input_shape)


@dataclass(eq=False)
class Transpose(Op):
    saves = "nothing"
    axes: Shape

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.transpose([self.axes.index(axis) for axis in range(grad.ndim)])


@dataclass(eq=False)
class BroadcastTo(Op):
    saves = "nothing"
    is_elementwise = True
    shape: Shape

    def forward(self, x: Array) -> Array:
        return self.xp.broadcast_to(x, self.shape)

    def backward(self, grad: Tensor) -> Tensor:
        return grad  # the tape undoes broadcasting, here as for every op


@dataclass(eq=False)
class Index(Op):
    """`x[key]`, where the key holds integers, slices, None, `...` and arrays."""

    saves = "shapes"
    key: tuple[Any, ...]

    def forward(self, x: Array) -> Array:
        return self.backend.gather(x, self.key)

    def backward(self, grad: Tensor, input_shape: Shape) -> Tensor:
        return grad.apply(ScatterAdd(self.key, input_shape))


@dataclass(eq=False)
class ScatterAdd(Op):
    """Zeros of `shape`, with the input added at `key`."""

    saves = "nothing"
    key: tuple[Any, ...]
    shape: Shape

    def forward(self, values: Array) -> Array:
        return self.backend.scatter_add(values, self.key, self.shape)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.apply(Index(self.key))


@dataclass(eq=False)
class Concatenate(Op):
    saves = "shapes"
    axis: int

    def forward(self, *parts: Array) -> Array:
        return self.xp.concatenate(parts, axis=self.axis)

    def backward(self, grad: Tensor, *shapes: Shape) -> Any:
        edges = [0, *itertools.accumulate(shape[self.axis] for shape in shapes)]
        leading = [slice(None)] * self.axis
        return [grad[*leading, start:stop] for start, stop in itertools.pairwise(edges)]


@dataclass(eq=False)
class Pad(Op):
    saves = "nothing"
    widths: Pairs
    value: float

    def forward(self, x: Array) -> Array:
        check_fill("constant_values", self.value, x.dtype)
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True))
        padded = self.xp.full(shape, self.value, x.dtype)
        padded[self._inside()] = x
        return padded

    def backward(self, grad: Tensor) -> Tensor:
        return grad[self._inside()]

    def _inside(self) -> tuple[slice, ...]:
        return tuple(slice(before, -after or None) for before, after in self.widths)


def check_fill(name: str, value: Any, dtype: np.dtype[Any]) -> None:
    """Refuse a padding value that an array of `dtype` would silently turn into another."""
    if not isinstance(value, numbers.Real | np.bool_):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if dtype.kind in "iu":
        limits, number = np.iinfo(dtype), np.asarray(value).item()
        if not limits.min <= number <= limits.max or number % 1:
            raise ValueError(f"{name} {value} does not fit the input's {dtype}")


# Ops whose indices are a Tensor, and so may come from the model's input


@dataclass(eq=False)
class Take(Op):
    """The elements at `indices` along `axis`. Each other axis of `indices` is that of `x`, or 1."""

    axis: int

    def forward(self, x: Array, indices: Array) -> Array:
        return self.backend.gather(x, _key(self.xp, indices, self.axis, x.shape))

    def backward(self, grad: Tensor, x: Tensor, indices: Tensor) -> Any:
        return grad.apply(Put(self.axis, x.shape[self.axis]), indices), None


@dataclass(eq=False)
class Put(Op):
    """Zeros with `length` along `axis`, to which the values are added at `indices`."""

    axis: int
    length: int

    def forward(self, values: Array, indices: Array) -> Array:
        shape = *values.shape[: self.axis], self.length, *values.shape[self.axis + 1 :]
        return self.backend.scatter_add(values, _key(self.xp, indices, self.axis, shape), shape)

    def backward(self, grad: Tensor, values: Tensor, indices: Tensor) -> Any:
        return grad.apply(Take(self.axis), indices), None


@dataclass(eq=False)
class ArgSort(Op):
    """The indices that sort along `axis`. Equal elements keep their order, and NaN comes last."""

    axis: int

    def forward(self, x: Array) -> Array:
        return self.xp.argsort(x, axis=self.axis, kind="stable")


def _key(xp: Any, indices: Array, axis: int, shape: Shape) -> tuple[Array, ...]:
    """An index array for each axis, but for the last ones if they are taken whole."""
    while indices.ndim > axis + 1 and indices.shape[-1] == 1:
        indices = indices[..., 0]
    rank = indices.ndim
    return tuple(
        indices if i == axis else xp.arange(shape[i]).reshape(-1, *[1] * (rank - i - 1))
        for i in range(rank)
    )

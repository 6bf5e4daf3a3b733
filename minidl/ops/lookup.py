"""Ops whose indices are a Tensor, and so may come from the model's input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.backend import Array
from minidl.shapes import Shape
from minidl.tape import Op

if TYPE_CHECKING:
    from minidl.tensor import Tensor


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

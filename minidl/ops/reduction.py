"""Ops that combine the elements along some axes. The axes are sorted and not negative."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from minidl.backend import Array
from minidl.shapes import Shape
from minidl.tape import Op

if TYPE_CHECKING:
    from minidl.tensor import Tensor


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    """`shape` after a reduction that keeps each of `axes` with length one."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@dataclass(eq=False)
class Sum(Op):
    saves = "shapes"
    axes: Shape

    def forward(self, x: Array) -> Array:
        return self.backend.sum(x, self.axes)

    def backward(self, grad: Tensor, input_shape: Shape) -> Tensor:
        if grad.ndim:
            grad = grad.reshape(kept_shape(input_shape, self.axes))
        return grad.broadcast_to(input_shape)


@dataclass(eq=False)
class Extreme(Op):
    """The "max" or the "min". The first element that holds it takes the whole gradient."""

    kind: str
    axes: Shape

    def forward(self, x: Array) -> Array:
        return getattr(x, self.kind)(axis=self.axes)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        others = [axis for axis in range(x.ndim) if axis not in self.axes]
        order = [*others, *self.axes]
        moved = x.detach().transpose(order)
        count = math.prod(moved.shape[len(others) :])
        rows = moved.reshape(*moved.shape[: len(others)], count)  # the reduced axes as one
        first = rows.apply(ArgExtreme(self.kind, len(others)))
        is_first = first[..., None] == x.wrap(self.xp.arange(count))
        routed = grad[..., None].where(is_first, 0).reshape(moved.shape)
        return routed.transpose([order.index(axis) for axis in range(x.ndim)])


@dataclass(eq=False)
class ArgExtreme(Op):
    """The position of the first "max" or "min" along one axis."""

    kind: str
    axis: int

    def forward(self, x: Array) -> Array:
        return getattr(x, "arg" + self.kind)(axis=self.axis)


@dataclass(eq=False)
class LogSoftmax(Op):
    saves = "result"
    axis: int

    def forward(self, x: Array) -> Array:
        return self.backend.log_softmax(x, self.axis)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return grad - result.exp() * grad.sum(self.axis, keepdims=True)


@dataclass(eq=False)
class Softmax(Op):
    """`y = exp(x) / sum(exp(x))` along `axis`, whose Jacobian is `diag(y) - outer(y, y)`."""

    saves = "result"
    axis: int

    def forward(self, x: Array) -> Array:
        return self.backend.softmax(x, self.axis)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return result * (grad - (grad * result).sum(self.axis, keepdims=True))

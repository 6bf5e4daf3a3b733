"""Ops that combine the elements along some axes. The axes are sorted and not negative."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from minidl.core.engine import Op
from minidl.core.kernels import Array
from minidl.core.ops.movement import Pad
from minidl.core.shapes import Shape

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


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


@dataclass(eq=False)
class CumSum(Op):
    saves = "nothing"
    axis: int

    def forward(self, x: Array) -> Array:
        if x.dtype.kind != "f":
            return x.cumsum(axis=self.axis)
        return x.cumsum(axis=self.axis, dtype=np.float64).astype(x.dtype)  # float32 would drift

    def backward(self, grad: Tensor) -> Tensor:
        backwards = *[slice(None)] * self.axis, slice(None, None, -1)
        return grad[backwards].apply(CumSum(self.axis))[backwards]


@dataclass(eq=False)
class CumProd(Op):
    axis: int

    def forward(self, x: Array) -> Array:
        return x.cumprod(axis=self.axis)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        # Dividing the result by x[i] would fail at a zero. So multiply the product before x[i] by
        # after[i] = grad[i] + x[i + 1] * after[i + 1], whose reach doubles in each round.
        before = self._shifted(x, 1, 1).apply(CumProd(self.axis))
        after, factor, reach = grad, self._shifted(x, -1, 0), 1
        while reach < x.shape[self.axis]:
            after = after + factor * self._shifted(after, -reach, 0)
            factor = factor * self._shifted(factor, -reach, 0)
            reach *= 2
        return before * after

    def _shifted(self, x: Tensor, steps: int, fill: float) -> Tensor:
        widths = [(0, 0)] * x.ndim
        widths[self.axis] = max(steps, 0), max(-steps, 0)
        kept = slice(None, -steps) if steps > 0 else slice(-steps, None)
        return x.apply(Pad(tuple(widths), fill))[*[slice(None)] * self.axis, kept]

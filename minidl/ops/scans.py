"""Running sums and products along one axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from minidl.backend import Array
from minidl.ops.movement import Pad
from minidl.tape import Op

if TYPE_CHECKING:
    from minidl.tensor import Tensor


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

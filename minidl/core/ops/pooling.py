"""Pooling, upsampling and interpolation of `(N, C, *size)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core.engine import Op
from minidl.core.kernels import Array, argmax_mask
from minidl.core.ops.convolution import Im2Col
from minidl.core.resampling import Taps
from minidl.core.window import Window

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


@dataclass(eq=False)
class MaxPool(Op):
    """Each window's maximum, and its argmax: the number of the kernel offset that holds it."""

    saves = "nothing"
    num_aux = 1
    window: Window

    def forward(self, x: Array) -> tuple[Array, Array]:
        y, argmax = self.backend.max_pool(x, self.window)
        return y, argmax

    def backward(self, grad: Tensor, argmax: Tensor) -> Tensor:
        return grad.apply(MaxPoolGrad(self.window), argmax)


@dataclass(eq=False)
class MaxPoolIndices(Op):
    """Each maximum's flat position within one channel's unpadded image."""

    window: Window

    def forward(self, x: Array) -> Array:
        _, argmax = self.backend.max_pool(x, self.window)
        positions = self.xp.arange(math.prod(x.shape[2:]), dtype=np.int64)
        cols = self.backend.im2col(positions.reshape(1, 1, *x.shape[2:]), self.window)
        return self.xp.where(argmax_mask(self.xp, argmax, self.window), cols, 0).sum(axis=2)


@dataclass(eq=False)
class MaxPoolGrad(Op):
    """Puts each value of `y` on the pixel that held its window's maximum."""

    window: Window

    def forward(self, y: Array, argmax: Array) -> Array:
        return self.backend.max_pool_grad(y, argmax, self.window)

    def backward(self, grad: Tensor, y: Tensor, argmax: Tensor) -> Any:
        is_maximum = grad.wrap(argmax_mask(self.xp, argmax.data, self.window))
        return grad.apply(Im2Col(self.window)).where(is_maximum, 0).sum(2), None


@dataclass(eq=False)
class AvgPool(Op):
    """Each window's sum over a `divisor`: by default, the number of pixels that count."""

    saves = "nothing"
    window: Window
    exclusive: bool = True
    divisor: int | None = None

    def forward(self, x: Array) -> Array:
        return average(x, lambda x: self.backend.sum_pool(x, self.window), self.counts())

    def backward(self, grad: Tensor) -> Tensor:
        return (grad / grad.wrap(self.counts())).apply(SumPoolGrad(self.window))

    def counts(self) -> Array:
        """What each window's sum is divided by."""
        if self.divisor is not None or not self.window.is_padded:
            return self.xp.full((), self.divisor or self.window.cells, np.int64)
        window = self.window if self.exclusive else self.window.padding_as_input()
        return self.backend.sum_pool(self.xp.ones((1, 1, *window.input_size), np.int64), window)


@dataclass(eq=False)
class SumPoolGrad(Op):
    """Sum pooling's backward: adds each value to every pixel of its window."""

    saves = "nothing"
    window: Window

    def forward(self, y: Array) -> Array:
        return self.backend.spread(y, self.window)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.apply(SumPool(self.window))


@dataclass(eq=False)
class SumPool(Op):
    """Each window's sum. This and SumPoolGrad are each other's gradient."""

    saves = "nothing"
    window: Window

    def forward(self, x: Array) -> Array:
        wide = x.astype(np.float32) if x.dtype == np.float16 else x  # to round only once
        return self.backend.sum_pool(wide, self.window).astype(x.dtype, copy=False)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.apply(SumPoolGrad(self.window))


class Upsample(SumPoolGrad):
    """Nearest upsampling by whole factors: sum pooling's backward, with windows that tile."""


@dataclass(eq=False)
class Resample(Op):
    """Weighted sums along each spatial axis in turn."""

    saves = "nothing"
    taps: Sequence[Taps]

    def forward(self, x: Array) -> Array:
        if x.dtype == np.float16:  # too coarse to hold the weights, or to round at every step
            return self.weighted_sums(x.astype(np.float32)).astype(np.float16)
        return self.weighted_sums(x)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.apply(Resample([taps.transposed for taps in self.taps]))

    def weighted_sums(self, x: Array) -> Array:
        # Shrinking first keeps every step no larger than the input or the result.
        for axis, taps in sorted(enumerate(self.taps, start=2), key=lambda pair: pair[1].growth):
            x = self.backend.resample(x, axis, taps)
        return x


@dataclass(eq=False)
class Interpolate(Resample):
    """A Resample that remembers how its taps were chosen."""

    mode: str
    align_corners: bool
    factors: Sequence[float] | None


class AdaptiveAvgPool(Resample):
    def forward(self, x: Array) -> Array:
        return average(x, self.weighted_sums, self.counts())

    def backward(self, grad: Tensor) -> Tensor:
        return super().backward(grad / grad.wrap(self.counts()))

    def counts(self) -> Array:
        """The number of pixels in each window."""
        size = [taps.size for taps in self.taps]
        return self.weighted_sums(self.xp.ones((1, 1, *size), np.int64))


# Averages that neither overflow nor round twice, in any dtype


def average(x: Array, sums: Callable[[Array], Array], counts: Array) -> Array:
    """`sums(x) / counts` in the dtype of `x`, without overflowing it on the way."""
    if x.dtype.kind == "f":
        wide = np.promote_types(x.dtype, np.float32)
        return (sums(x.astype(wide, copy=False)) / counts.astype(wide)).astype(x.dtype, copy=False)

    # Only a small divisor_override can lift an average out of the dtype's range. It saturates.
    limits = np.iinfo(x.dtype)
    if x.dtype.itemsize < 8:
        mean = _rounded_quotient(sums(x.astype(np.int64)), counts)
        return mean.clip(limits.min, limits.max).astype(x.dtype)

    # Nothing is wider than 64 bits, so divide the upper and the lower 32 as in long division.
    upper, carried = divmod(sums((x >> 32).astype(np.int64)), counts)
    lower = _rounded_quotient((carried << 32) + sums((x & 0xFFFFFFFF).astype(np.int64)), counts)
    upper, lower = upper + (lower >> 32), lower & 0xFFFFFFFF
    mean = ((upper << 32) + lower).astype(x.dtype)
    mean[upper < limits.min >> 32] = limits.min
    mean[upper > limits.max >> 32] = limits.max
    return mean


def _rounded_quotient(totals: Array, counts: Array) -> Array:
    """`totals / counts` as the nearest integer. A half goes to the even neighbour."""
    quotient, remainder = divmod(totals, counts)
    return quotient + (2 * remainder + quotient % 2 > counts)

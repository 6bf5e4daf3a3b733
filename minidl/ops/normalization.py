"""Batch normalisation of `(N, C, ...)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.backend import Array
from minidl.backend.base import other_axes, per_channel
from minidl.tape import Op, state

if TYPE_CHECKING:
    from minidl.tensor import Tensor


@dataclass(eq=False)
class BatchNorm(Op):
    """Normalises each channel by its mean and variance in this batch, then scales and shifts it."""

    eps: float

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        self.mean, self.variance = self.backend.channel_moments(x)
        self.inverse_std = 1 / self.xp.sqrt(self.variance + self.eps)
        return self.backend.batch_norm(x, self.mean, weight * self.inverse_std, bias)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        if not state.recording:  # nobody will differentiate this gradient: one kernel can do it
            arrays = grad.data, x.data, self.mean, self.inverse_std, weight.data
            return [grad.wrap(array) for array in self.backend.batch_norm_grad(*arrays)]

        # A cell moves its own result, and through the mean and the variance all the others too.
        axes = other_axes(x)
        std = (x.var(axes, keepdims=True) + self.eps).sqrt()
        normal = (x - x.mean(axes, keepdims=True)) / std
        through_mean = grad.mean(axes, keepdims=True)
        through_variance = normal * (grad * normal).mean(axes, keepdims=True)
        x_grad = (grad - through_mean - through_variance) * per_channel(weight, x) / std
        return x_grad, (grad * normal).sum(axes), grad.sum(axes)


@dataclass(eq=False)
class FixedBatchNorm(Op):
    """The same with a given mean and variance, which are constants."""

    eps: float

    def forward(self, x: Array, weight: Array, bias: Array, mean: Array, variance: Array) -> Array:
        return self.backend.batch_norm(x, mean, weight / self.xp.sqrt(variance + self.eps), bias)

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> Any:
        std, axes = (variance + self.eps).sqrt(), other_axes(grad)
        return (
            lambda: grad * per_channel(weight / std, grad),
            lambda: (grad * (x - per_channel(mean, grad))).sum(axes) / std,
            lambda: grad.sum(axes),
            None,
            None,
        )

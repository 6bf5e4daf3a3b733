"""Batch and group normalisation of `(N, C, ...)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.core import engine, formulas
from minidl.core.engine import Op
from minidl.core.kernels import Array, other_axes, per_channel
from minidl.core.ops.elementwise import RunKernel

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


@dataclass(eq=False)
class BatchNorm(Op):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, and those statistics of the batch."""

    num_aux = 2
    eps: float

    def forward(self, x: Array, weight: Array, bias: Array) -> tuple[Array, Array, Array]:
        mean, variance = self.backend.channel_moments(x)
        _, scale = self.backend.norm_scale(variance, weight, self.eps)
        return self.backend.batch_norm(x, mean, scale, bias), mean, variance

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> Any:
        return grad.apply(BatchNormGrad(self.eps), x, weight, mean, variance)


@dataclass(eq=False)
class BatchNormGrad(Op):
    """BatchNorm's three gradients, from the result's gradient `y` and the statistics of `x`."""

    eps: float

    def forward(self, y: Array, x: Array, weight: Array, mean: Array, variance: Array) -> Any:
        inverse_std, _ = self.backend.norm_scale(variance, weight, self.eps)
        return tuple(self.backend.batch_norm_grad(y, x, mean, inverse_std, weight))

    def backward(self, grads: Any, y: Tensor, x: Tensor, weight: Tensor, *_: Tensor) -> Any:
        # Only second derivatives come here. The gradient of x is `project(y) * weight / std`.
        axes = other_axes(x)
        std = (x.var(axes, keepdims=True) + self.eps).sqrt()
        normal = (x - x.mean(axes, keepdims=True)) / std

        def mean(a: Tensor) -> Tensor:
            return a.mean(axes, keepdims=True)

        def project(a: Tensor) -> Tensor:
            return a - mean(a) - normal * mean(a * normal)

        for_weight, for_bias = per_channel(grads[1], x), per_channel(grads[2], x)
        scaled = grads[0] * per_channel(weight, x) / std
        y_grad = project(scaled) + normal * for_weight + for_bias
        normal_grad = y * (for_weight - mean(scaled * normal)) - scaled * mean(y * normal)
        x_grad = (project(normal_grad) - normal * mean(scaled * project(y))) / std
        return y_grad, x_grad, (grads[0] * project(y) / std).sum(axes), None, None


@dataclass(eq=False)
class FixedBatchNorm(Op):
    """The same with a given mean and variance, which are constants."""

    eps: float

    def forward(self, x: Array, weight: Array, bias: Array, mean: Array, variance: Array) -> Array:
        _, scale = self.backend.norm_scale(variance, weight, self.eps)
        return self.backend.batch_norm(x, mean, scale, bias)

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


@dataclass(eq=False)
class GroupNorm(Op):
    """The same with the mean and the variance of each image's `groups` of channels."""

    groups: int
    eps: float

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.backend.group_norm(x, weight, bias, self.groups, self.eps)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        if engine.grad_mode.is_enabled:  # a second derivative may follow
            return formulas.group_norm_grad(grad, x, weight, self.groups, self.eps)
        return RunKernel("group_norm_grad", self.groups, self.eps)(grad, x, weight)

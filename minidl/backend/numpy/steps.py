"""What each kernel of a program computes, on one chunk of the batch.

Each is a few of the backend's own kernels. What it returns for a weight is the chunk's part of a
sum. It may change its own results in place, but never its inputs.
"""

from typing import Any

import numpy as np

from minidl.backend.base import Backend
from minidl.backend.numpy import channels, elementwise, layout
from minidl.core.formulas import Formula
from minidl.core.kernels import Array, other_axes, per_channel
from minidl.core.shapes import Shape
from minidl.core.window import Window


class Steps:
    """Arrays are `(n, C, *size)`. A kernel's result gets the `bias`, and then the `relu`."""

    def __init__(self, backend: Backend, batch: int) -> None:
        self.backend, self.batch = backend, batch

    def _finish(self, y: Array, bias: Array | None, relu: bool) -> Array:
        if bias is not None:
            with layout.unbuffered():
                y += per_channel(bias, y)
        if relu:
            flat = y.ravel("K")  # a view, as every result of ours is dense in some order
            elementwise.relu(flat, flat)
        return y

    # Forward

    def conv(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        window: Window,
        groups: int,
        relu: bool = False,
    ) -> Array:
        return self._finish(self.backend.conv(x, weight, bias, window, groups), None, relu)

    def linear(
        self, x: Array, weight: Array, bias: Array | None = None, relu: bool = False
    ) -> Array:
        return self._finish(self.backend.matmul(weight, x.T).T, bias, relu)

    def max_pool(
        self, x: Array, bias: Array | None = None, *, window: Window, relu: bool = False
    ) -> tuple[Array, Array]:
        y, argmax = self.backend.max_pool(x, window)
        return self._finish(y, bias, relu), argmax

    def sum_pool(self, x: Array, window: Window, scale: float = 1) -> Array:
        y = self.backend.sum_pool(x, window)
        return y if scale == 1 else np.multiply(y, scale, out=y)

    def spread(self, y: Array, window: Window, scale: float = 1) -> Array:
        return self.backend.spread(y if scale == 1 else y * scale, window)

    def add(self, a: Array, b: Array, relu: bool = False) -> Array:
        return self._finish(a + b, None, relu)

    def add_bias(self, x: Array, bias: Array, relu: bool = False) -> Array:
        return self._finish(x.copy("K"), bias, relu)

    def relu(self, x: Array) -> Array:
        return self.backend.relu(x)

    def activation(self, x: Array, formula: Formula) -> Array:
        return self.backend.activation(x, formula)

    def concatenate(self, *parts: Array) -> Array:
        """Along the channels."""
        return np.concatenate(parts, axis=1)

    def group_norm(self, x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
        return self.backend.group_norm(x, weight, bias, groups, eps)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """`shape` is the whole batch's. The result is a copy, as every kernel's is."""
        features = layout.copy(x.transpose(*range(1, x.ndim), 0)).reshape(*shape[1:], len(x))
        y = features.transpose(-1, *range(len(shape) - 1))
        return layout.batch_first(layout.batch_last(y), y.ndim) if y.ndim > 2 else y

    def channel_moments(self, x: Array) -> tuple[Array, Array]:
        """The runner combines these, as they are no parts of a sum."""
        return self.backend.channel_moments(x)

    def norm_scale(self, variance: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        inverse_std = 1 / np.sqrt(variance + eps)
        return inverse_std, weight * inverse_std

    def batch_norm(
        self, x: Array, mean: Array, scale: Array, bias: Array, relu: bool = False
    ) -> Array:
        return self._finish(self.backend.batch_norm(x, mean, scale, bias), None, relu)

    def fold_batch_norm(
        self, weight: Array, mean: Array, scale: Array, shift: Array, bias: Any = 0
    ) -> tuple[Array, Array]:
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), (bias - mean) * scale + shift

    def mix_offsets(self, weight: Array, matrix: Array, shape: Shape) -> Array:
        """`(F, C, K)` to `(C, F, K')`, each new offset a sum of those that `matrix` marks."""
        kernels = weight.swapaxes(0, 1).reshape(-1, len(matrix))
        return (kernels @ matrix.astype(weight.dtype)).reshape(shape)

    # Backward

    def conv_input_grad(
        self, grad: Array, weight: Array, window: Window, groups: int, is_sparse: bool = False
    ) -> Array:
        return self.backend.conv_input_grad(grad, weight, window, groups)

    def conv_weight_grad(
        self, x: Array, grad: Array, window: Window, groups: int, is_sparse: bool = False
    ) -> Array:
        return self.backend.conv_weight_grad(x, grad, window, groups)

    def linear_input_grad(self, grad: Array, weight: Array) -> Array:
        return self.backend.matmul(weight.T, grad.T).T

    def linear_weight_grad(self, x: Array, grad: Array) -> Array:
        return self.backend.matmul(grad.T, x)

    def max_pool_grad(self, grad: Array, argmax: Array, window: Window) -> Array:
        return self.backend.max_pool_grad(grad, argmax, window)

    def relu_grad(self, grad: Array, y: Array) -> Array:
        return self.backend.relu_grad(grad, y)

    def activation_grad(self, grad: Array, x: Array, formula: Formula) -> Array:
        return self.backend.activation_grad(grad, x, formula)

    def slice_channels(self, grad: Array, start: int, stop: int) -> Array:
        return grad[:, start:stop].copy("K")

    def group_norm_grad(
        self, grad: Array, x: Array, weight: Array, groups: int, eps: float
    ) -> tuple[Array, ...]:
        return self.backend.group_norm_grad(grad, x, weight, groups, eps)

    def channel_sums(self, grad: Array) -> Array:
        return self.backend.sum(grad, other_axes(grad))

    def batch_norm_sums(
        self, grad: Array, x: Array, mean: Array, inverse_std: Array
    ) -> tuple[Array, Array]:
        """The gradients of BatchNorm's weight and bias."""
        return channels.batch_norm_sums(_rows(grad), _rows(x), mean, inverse_std)

    def batch_norm_grad(self, grad: Array, x: Array, *per_channel: Array) -> Array:
        """That of its input, from the mean, `inverse_std`, the scale and those two gradients."""
        count = self.batch * x[0, 0].size
        x_grad = channels.batch_norm_grad(_rows(grad), _rows(x), count, *per_channel)
        return layout.batch_first(x_grad, x.ndim) if x.ndim > 2 else x_grad[0].T

    def fixed_batch_norm_grad(self, grad: Array, scale: Array) -> Array:
        return grad * per_channel(scale, grad)


def _rows(x: Array) -> Array:
    return layout.batch_last(x) if x.ndim > 2 else layout.dense(x.T)[None]

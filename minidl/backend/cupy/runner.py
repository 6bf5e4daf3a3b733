"""Runs a compiled program on the GPU. A launch costs the host more than most kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minidl.backend.cupy.launch import dense
from minidl.backend.numpy.steps import Steps
from minidl.backend.program import Call, Program
from minidl.core.kernels import Array
from minidl.core.shapes import Shape
from minidl.core.window import Window

if TYPE_CHECKING:
    from minidl.backend.cupy.kernels import CupyBackend


class Runner:
    """One call after the other. Each array is let go after its last use."""

    nbytes = 0

    def __init__(self, program: Program, backend: CupyBackend) -> None:
        self._program, self._calls = program, _fused(program)
        self._steps = GpuSteps(backend, next(x.shape[0] for x in program.inputs if x.per_image))
        self._steps.is_backward = any(call.kernel.endswith("weight_grad") for call in program.calls)
        self._last_use = {x: call for call in self._calls for x in call.inputs}

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        program = self._program
        arrays = dict(zip(program.inputs, inputs, strict=True))
        for call in self._calls:
            step = getattr(self._steps, call.kernel)
            results = step(*[arrays[x] for x in call.inputs], **call.settings)
            results = results if isinstance(results, tuple) else [results]
            arrays.update(zip(call.outputs, results, strict=True))
            for x in call.inputs:
                if self._last_use[x] is call and x not in program.outputs:
                    arrays.pop(x, None)
        return [
            arrays[y] if y.per_image else dense(arrays[y]).reshape(y.shape) for y in program.outputs
        ]


def _fused(program: Program) -> list[Call]:
    """The calls, in which BatchNorm's kernels take on their neighbours' work."""
    calls = list(program.calls)
    for call in program.calls:
        y = call.outputs[-1]
        users = [other for other in calls if y in other.inputs]
        if call.kernel == "channel_moments" and (
            scaling := [x for x in users if x.kernel == "norm_scale"]
        ):
            inputs, outputs = (
                [*call.inputs, scaling[0].inputs[1]],
                call.outputs + scaling[0].outputs,
            )
            calls[calls.index(call)] = Call("statistics", inputs, outputs, scaling[0].settings)
            calls.remove(scaling[0])
        is_for_norm = all(x.kernel in ("batch_norm_sums", "batch_norm_grad") for x in users)
        if call.kernel == "relu_grad" and users and is_for_norm and y not in program.outputs:
            calls.remove(call)
            for user in users:
                gated = replace(
                    user, kernel=f"gated_{user.kernel}", inputs=call.inputs + user.inputs[1:]
                )
                calls[calls.index(user)] = gated
    return calls


class GpuSteps(Steps):
    """`Steps` without NumPy's own layout, and with a kernel for each bias and ReLU."""

    backend: CupyBackend
    is_backward = False

    def _finish(self, y: Array, bias: Array | None, relu: bool) -> Array:
        if bias is None and not relu:
            return y
        channels, run = y.shape[1], math.prod(y.shape[2:])
        if not y.flags.c_contiguous and y.swapaxes(0, 1).flags.c_contiguous:
            run *= len(y)
        else:
            y = dense(y)
        epilogue = y if bias is None else dense(bias), bias is not None, relu
        self.backend._launch("elementwise.add_bias", y.dtype, y.size, channels, run, *epilogue, y)
        return y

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
        return self._finish(self.backend.conv(x, weight, None, window, groups), bias, relu)

    def linear(
        self, x: Array, weight: Array, bias: Array | None = None, relu: bool = False
    ) -> Array:
        return self._finish(self.backend.matmul(x, weight.T), bias, relu)

    def linear_input_grad(self, grad: Array, weight: Array) -> Array:
        return self.backend.matmul(grad, weight)

    def max_pool(
        self, x: Array, bias: Array | None = None, *, window: Window, relu: bool = False
    ) -> tuple[Array, Array]:
        return self.backend._max_pool(x, window, bias, relu)

    def sum_pool(self, x: Array, window: Window, scale: float = 1) -> Array:
        y = self.backend.sum_pool(x, window)
        return y if scale == 1 else y * scale

    def concatenate(self, *parts: Array) -> Array:
        return self.backend.xp.concatenate(parts, axis=1)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """A gradient may stay a view, but a result must not share the memory of an input."""
        return (x if self.is_backward else x.copy()).reshape(shape)

    def mix_offsets(self, weight: Array, matrix: Array, shape: Shape) -> Array:
        return super().mix_offsets(weight, self.backend.asarray(matrix), shape)

    def norm_scale(self, variance: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        inverse_std = 1 / self.backend.xp.sqrt(variance + eps)
        return inverse_std, weight * inverse_std

    def statistics(self, x: Array, weight: Array, eps: float) -> tuple[Array, ...]:
        """`channel_moments`, and then `norm_scale`."""
        return self.backend._channels.statistics(x, weight, eps)

    def batch_norm(
        self, x: Array, mean: Array, scale: Array, bias: Array, relu: bool = False
    ) -> Array:
        return self.backend._channels.batch_norm(x, mean, scale, bias, relu=relu)

    def batch_norm_sums(self, grad: Array, x: Array, mean: Array, inverse_std: Array) -> Any:
        return self.backend._channels.batch_norm_sums(grad, x, mean, inverse_std)

    def batch_norm_grad(self, grad: Array, x: Array, *per_channel: Array) -> Array:
        return self.backend._channels.batch_norm_grad(grad, x, *per_channel)

    def gated_batch_norm_sums(self, grad: Array, y: Array, *others: Array) -> Any:
        """`relu_grad(grad, y)`, and then `batch_norm_sums`."""
        return self.backend._channels.batch_norm_sums(grad, *others, y=y)

    def gated_batch_norm_grad(self, grad: Array, y: Array, *others: Array) -> Array:
        """`relu_grad(grad, y)`, and then `batch_norm_grad`."""
        return self.backend._channels.batch_norm_grad(grad, *others, y=y)

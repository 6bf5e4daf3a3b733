"""Instructions for sums, BatchNorm and GroupNorm."""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, Each, image_size, pixel_count
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.kernels import channels, elementwise
from minidl.backend.numba.lowering.flat import accumulator
from minidl.backend.numba.lowering.pooling import sum_pixels
from minidl.backend.program import Variable
from minidl.core import Shape


def sum(code: Assembler, total: Variable, x: Variable, axes: Shape) -> None:
    if total.per_image:
        sum_pixels(code, total, x, np.arange(pixel_count(x))[None])
        return
    sums = _sums(code, x, None)
    code.emit(channels.finish_sums, *sums, None, None, None, total, writes=[total], items=1)


def channel_moments(code: Assembler, mean: Variable, variance: Variable, x: Variable) -> None:
    operands = *_sums(code, x, x), 1, x.size // x.shape[1], mean, variance
    code.emit(channels.finish_moments, *operands, writes=[mean, variance], items=1)


def norm_scale(code: Assembler, inverse_std: Variable, scale: Variable, *arguments: Any) -> None:
    variance, weight, eps = arguments
    operands = scale.size, variance, weight, np.array([float(eps)]), inverse_std, scale
    code.emit(channels.norm_scale, *operands, writes=[inverse_std, scale], items=1)


def fold_batch_norm(code: Assembler, weight: Variable, bias: Variable, *inputs: Variable) -> None:
    operands = bias.size, weight.size // bias.size, *(*inputs, None)[:5], weight, bias
    code.emit(channels.fold_batch_norm, *operands, writes=[weight, bias], items=1)


def batch_norm(
    code: Assembler, y: Variable, x: Variable, *per_channel: Variable, relu: bool = False
) -> None:
    _affine(code, y, x, *per_channel, None, None, relu)


def batch_norm_sums(code: Assembler, weight_grad: Any, bias_grad: Any, *inputs: Variable) -> None:
    grad, x, mean, inverse_std = inputs
    operands = *_sums(code, grad, x), mean, inverse_std, weight_grad, bias_grad
    code.emit(channels.finish_sums, *operands, writes=[weight_grad, bias_grad], items=1)


def batch_norm_input_grad(
    code: Assembler, out: Variable, grad: Variable, x: Variable, mean: Variable, *terms: Any
) -> None:
    factor, shift, scale = results = [Variable(mean.shape) for _ in range(3)]
    operands = mean.size, 1, terms[-1], *terms[:-1], *results
    code.emit(channels.norm_grad_factors, *operands, writes=results, items=1)
    _affine(code, out, x, mean, factor, shift, grad, scale, False)


def _affine(code: Assembler, y: Variable, x: Variable, *terms: Any) -> None:
    code.emit(channels.affine, Each(pixel_count(x)), x.shape[1], x, *terms, y, writes=[y])


def _sums(code: Assembler, a: Variable, b: Variable | None) -> tuple[Any, ...]:
    """Sum `a` and `a * b` for each chunk. Returns the operands with which to finish the sums."""
    totals = accumulator(code, 4 * a.shape[1])  # (2, C) in float64
    operands = Each(pixel_count(a)), a.shape[1], a, b, totals
    code.emit(channels.channel_sums, *operands, writes=[totals])
    return a.shape[1], totals, code.chunks, totals.size // 2


# GroupNorm takes BatchNorm's kernels through one image at a time.


def group_norm(
    code: Assembler, y: Variable, x: Variable, weight: Variable, bias: Variable, *settings: Any
) -> None:
    image = _Image(code, x, weight, *settings)
    image.affine(y, image.scale, bias, None, None)


def group_norm_grad(code: Assembler, *arguments: Any) -> None:
    x_grad, *grads, grad, x, weight, groups, eps = arguments  # `grads`: the weight's and the bias's
    image = _Image(code, x, weight, groups, eps)
    operands = weight.size, image.sums(grad), 1, 0, image.mean, image.inverse_std
    image.emit(channels.finish_sums, *operands, results=grads)
    factor, shift, scale = results = image.per_channel(3)
    terms = weight.size, image.group, image.pixels, image.inverse_std, weight, *grads
    image.emit(channels.norm_grad_factors, *terms, results=results)
    image.affine(x_grad, factor, shift, grad, scale)


class _Image:
    """One image of `x`, with its channels' `mean`, `inverse_std` and `scale`."""

    def __init__(
        self, code: Assembler, x: Variable, weight: Variable, groups: int, eps: float
    ) -> None:
        self.code, self.x = code, x
        self.channels, self.group, self.pixels = weight.size, weight.size // groups, pixel_count(x)
        self.mean, variance, self.inverse_std, self.scale = self.per_channel(4)
        operands = self.channels, self.sums(x), 1, 0, self.group, self.pixels
        self.emit(channels.finish_moments, *operands, results=[self.mean, variance])
        terms = self.channels, variance, weight, np.array([float(eps)])
        self.emit(channels.norm_scale, *terms, results=[self.inverse_std, self.scale])

    def per_channel(self, count: int) -> list[Variable]:
        return [self.code.images(self.channels, ()) for _ in range(count)]

    def emit(self, kernel: Kernel, *operands: Any, results: list[Variable]) -> None:
        self.code.emit(kernel, *operands, *results, writes=results, images=(1, 1))

    def sums(self, a: Variable) -> Variable:
        """Each channel's sums of `a` and of `a * x`."""
        totals = self.code.images(4 * self.channels, ())  # (2, C) in float64
        self.emit(elementwise.clear, image_size(totals), results=[totals])
        self.emit(channels.channel_sums, self.pixels, self.channels, a, self.x, results=[totals])
        return totals

    def affine(self, y: Variable, *terms: Variable | None) -> None:
        operands = self.pixels, self.channels, self.x, self.mean, *terms, 0
        self.emit(channels.affine, *operands, results=[y])

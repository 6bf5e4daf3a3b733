"""Instructions for BatchNorm and GroupNorm."""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, Each, image_size, pixel_count
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.kernels import channels, flat
from minidl.backend.numba.lowering.elementwise import Expression, Value, expression, fill
from minidl.backend.numba.lowering.weights import accumulator
from minidl.backend.numba.views import View
from minidl.backend.program import Variable


def channel_moments(code: Assembler, mean: Variable, variance: Variable, x: Variable) -> None:
    operands = *channel_sums(code, mean.size, x, x), 1, x.size // x.shape[1], mean, variance
    code.emit(channels.finish_moments, *operands, writes=[mean, variance], items=1)


def norm_scale(code: Assembler, inverse_std: Variable, scale: Variable, *arguments: Any) -> None:
    variance, weight, eps = arguments
    operands = scale.size, variance, weight, np.array([float(eps)]), inverse_std, scale
    code.emit(channels.norm_scale, *operands, writes=[inverse_std, scale], items=1)


def fold_batch_norm(code: Assembler, weight: Variable, bias: Variable, *inputs: Variable) -> None:
    operands = bias.size, weight.size // bias.size, *(*inputs, None)[:5], weight, bias
    code.emit(channels.fold_batch_norm, *operands, writes=[weight, bias], items=1)


def scaled(code: Assembler, x: Value, *terms: View) -> Expression:
    """BatchNorm's result, from the mean, the scale and the bias."""
    return expression(code, _affine, x, *[_per_channel(term, x) for term in terms])


def batch_norm_sums(code: Assembler, weight_grad: Any, bias_grad: Any, *inputs: Variable) -> None:
    grad, x, mean, inverse_std = inputs
    operands = *channel_sums(code, mean.size, grad, x), mean, inverse_std, weight_grad, bias_grad
    code.emit(channels.finish_sums, *operands, writes=[weight_grad, bias_grad], items=1)


def scaled_grad(code: Assembler, grad: Value, x: Value, mean: View, *terms: Any) -> Expression:
    """BatchNorm's gradient for its input."""
    results = [code.new(mean.shape) for _ in range(3)]
    operands = 1, mean.size, terms[-1], *terms[:-1], *results
    code.emit(channels.norm_grad_factors, *operands, writes=results, items=1)
    return expression(code, _affine_grad, grad, x, *[_per_channel(y, x) for y in (mean, *results)])


def _affine(x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    return (x - mean) * scale + bias


def _affine_grad(grad: Any, x: Any, mean: Any, factor: Any, shift: Any, scale: Any) -> Any:
    return grad * scale + _affine(x, mean, factor, shift)


def _per_channel(values: View, like: Value) -> View:
    return values[..., *[None] * (len(like.shape) - 2)]


def channel_sums(code: Assembler, count: int, a: Variable, b: Variable | None) -> tuple[Any, ...]:
    """Sum `count` channels of `a` and `a * b` in each chunk. Returns the operands for finishing."""
    totals = accumulator(code, 4 * count)  # (2, C) in float64
    operands = Each(a.size // count // code.batch), count, a, b, totals
    code.emit(channels.channel_sums, *operands, writes=[totals])
    return count, totals, code.chunks, totals.size // 2


# GroupNorm takes BatchNorm's kernels through one image at a time.


def group_norm(code: Assembler, y: View, x: View, weight: View, bias: View, *settings: Any) -> None:
    image = _Image(code, x, weight, *settings)
    fill(code, y, scaled(code, x, image.mean, image.scale, bias))


def group_norm_grad(code: Assembler, *arguments: Any) -> None:
    x_grad, *grads, grad, x, weight, groups, eps = arguments  # `grads`: the weight's and the bias's
    image = _Image(code, x, weight, groups, eps)
    operands = weight.size, image.sums(grad), 1, 0, image.mean, image.inverse_std
    image.emit(channels.finish_sums, *operands, results=grads)
    results = image.per_channel(3)
    terms = image.group, weight.size, image.pixels, image.inverse_std, weight, *grads
    image.emit(channels.norm_grad_factors, *terms, results=results)
    factors = [_per_channel(y, x) for y in (image.mean, *results)]
    fill(code, x_grad, expression(code, _affine_grad, grad, x, *factors))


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

    def per_channel(self, count: int) -> list[View]:
        return [self.code.new(self.x.shape[:2], (0, 1)) for _ in range(count)]

    def emit(self, kernel: Kernel, *operands: Any, results: list[Any]) -> None:
        self.code.emit(kernel, *operands, *results, writes=results, images=(1, 1))

    def sums(self, a: Variable) -> Variable:
        """Each channel's sums of `a` and of `a * x`."""
        totals = self.code.new((self.code.batch, 4 * self.channels), (0, 1))  # (2, C) in float64
        self.emit(flat.clear, image_size(totals), results=[totals])
        self.emit(channels.channel_sums, self.pixels, self.channels, a, self.x, results=[totals])
        return totals

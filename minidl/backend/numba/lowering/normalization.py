"""BatchNorm and GroupNorm, made of sums and of functions of each element."""

from typing import Any

from minidl.backend.numba.instructions import Assembler, pixel_count
from minidl.backend.numba.kernels import channels
from minidl.backend.numba.lowering import pooling
from minidl.backend.numba.lowering.elementwise import FORMULAS, Value, computed, expression, reshape
from minidl.backend.numba.views import View

_multiply, _sqrt = FORMULAS["multiply"], FORMULAS["sqrt"]


def channel_moments(code: Assembler, mean: View, variance: View, x: View) -> None:
    operands = *pooling.channel_sums(code, mean.size, x, x), x.size // mean.size, mean, variance
    code.emit(channels.finish_moments, *operands, writes=[mean, variance], items=1)


def batch_norm_sums(code: Assembler, weight_grad: View, bias_grad: View, *inputs: View) -> None:
    operands = *pooling.channel_sums(code, bias_grad.size, *inputs[:2]), *inputs[2:], weight_grad
    code.emit(channels.finish_sums, *operands, bias_grad, writes=[weight_grad, bias_grad], items=1)


# The others return their results.


def norm_scale(code: Assembler, variance: Value, weight: View, eps: float) -> list[Value]:
    inverse_std = computed(code, expression(code, lambda x: 1 / _sqrt(x + eps), variance))
    return [inverse_std, expression(code, _multiply, weight, inverse_std)]


def fold_batch_norm(code: Assembler, weight: View, *terms: View) -> list[Value]:
    bias = expression(code, lambda mean, scale, shift, b=0: (b - mean) * scale + shift, *terms)
    scale = terms[1][:, *[None] * (len(weight.shape) - 1)]
    return [expression(code, _multiply, weight, scale), bias]


def batch_norm(code: Assembler, x: Value, *terms: Value) -> Value:
    return _by_channel(code, lambda x, mean, scale, bias: (x - mean) * scale + bias, [x], terms)


def batch_norm_input_grad(code: Assembler, grad: Value, x: Value, *terms: Any) -> Value:
    def formula(grad: Any, x: Any, mean: Any, inverse_std: Any, weight: Any, *sums: Any) -> Any:
        through_moments = sums[1] + (x - mean) * inverse_std * sums[0]
        return (grad - through_moments * (1 / terms[5])) * (weight * inverse_std)

    return _by_channel(code, formula, [grad, x], terms[:5])


def group_norm(code: Assembler, x: Value, weight: View, bias: View, *settings: Any) -> Value:
    x = computed(code, x)
    mean, _, scale = _group_statistics(code, x, weight, *settings)
    return batch_norm(code, x, mean, scale, bias)


def group_norm_grad(code: Assembler, grad: Value, x: Value, weight: View, *settings: Any) -> Any:
    def formula(grad: Any, x: Any, mean: Any, inverse_std: Any, weight: Any, *means: Any) -> Any:
        return (grad * weight - means[1] - (x - mean) * inverse_std * means[0]) * inverse_std

    grad, x = computed(code, grad), computed(code, x)
    terms = *_group_statistics(code, x, weight, *settings)[:2], weight
    products = _by_channel(code, lambda g, x, mean, k: g * (x - mean) * k, [grad, x], terms[:2])
    sums = [_pixel_sums(code, y) for y in (products, grad)]  # the weight's and the bias's gradients
    scaled = [expression(code, _multiply, y, weight) for y in sums]
    means = [_group_means(code, y, x, settings[0]) for y in scaled]
    return [_by_channel(code, formula, [grad, x], [*terms, *means]), *sums]


def _group_statistics(code: Assembler, x: View, weight: View, groups: int, eps: float) -> Any:
    """For each image and channel, its group's mean, and the results of `norm_scale`."""
    mean = _group_means(code, _pixel_sums(code, x), x, groups)
    squares = _by_channel(code, lambda x, mean: (x - mean) * (x - mean), [x], [mean])
    variance = _group_means(code, _pixel_sums(code, squares), x, groups)
    return mean, *norm_scale(code, variance, weight, eps)


def _pixel_sums(code: Assembler, x: Value) -> View:
    return pooling.sum(code, x, tuple(range(2, len(x.shape))))


def _group_means(code: Assembler, sums: Value, x: View, groups: int) -> View:
    """From the channels' sums over the pixels of `x`, their groups' means: both `(N, C)`."""
    by_group = reshape(code, sums, (code.batch, groups, -1))
    totals = pooling.sum(code, by_group, (2,))[..., None].broadcast(by_group.shape)
    count = by_group.shape[2] * pixel_count(x)
    return reshape(code, expression(code, lambda total: total / count, totals), sums.shape)


def _by_channel(code: Assembler, formula: Any, images: list[Value], terms: Any) -> Value:
    """A `formula` of `images`, and of `terms` that are `(C,)` or `(N, C)`."""
    ones = [None] * (len(images[0].shape) - 2)
    return expression(code, formula, *images, *[computed(code, x)[..., *ones] for x in terms])

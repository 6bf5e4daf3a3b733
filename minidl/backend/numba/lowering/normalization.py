"""Instructions for biases and BatchNorm."""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, Each, pixel_count
from minidl.backend.numba.kernels import channels
from minidl.backend.numba.lowering.flat import accumulator
from minidl.backend.program import Variable

KERNELS = (
    *("add_bias", "channel_sums", "channel_moments", "norm_scale", "fold_batch_norm"),
    *("batch_norm", "batch_norm_sums", "batch_norm_grad", "fixed_batch_norm_grad"),
)


def add_bias(code: Assembler, y: Variable, x: Variable, bias: Variable, relu: bool = False) -> None:
    _affine(code, y, x, None, None, bias, None, None, relu)


def channel_sums(code: Assembler, total: Variable, x: Variable) -> None:
    sums = _sums(code, x, None)
    code.emit(channels.finish_sums, *sums, None, None, None, total, writes=[total], items=1)


def channel_moments(code: Assembler, mean: Variable, variance: Variable, x: Variable) -> None:
    operands = *_sums(code, x, x), x.size // x.shape[1], mean, variance
    code.emit(channels.finish_moments, *operands, writes=[mean, variance], items=1)


def norm_scale(
    code: Assembler, inverse_std: Variable, scale: Variable, *inputs: Variable, eps: float
) -> None:
    operands = scale.size, *inputs, np.array([float(eps)]), inverse_std, scale
    code.emit(channels.norm_scale, *operands, writes=[inverse_std, scale], items=1)


def fold_batch_norm(code: Assembler, weight: Variable, bias: Variable, *inputs: Variable) -> None:
    operands = bias.size, weight.size // bias.size, *(*inputs, None)[:5], weight, bias
    code.emit(channels.fold_batch_norm, *operands, writes=[weight, bias], items=1)


def batch_norm(
    code: Assembler, y: Variable, x: Variable, *per_channel: Variable, relu: bool = False
) -> None:
    _affine(code, y, x, *per_channel, None, None, relu)


def batch_norm_sums(
    code: Assembler,
    weight_grad: Variable,
    bias_grad: Variable,
    grad: Variable,
    x: Variable,
    *statistics: Variable,
) -> None:
    operands = *_sums(code, grad, x), *statistics, weight_grad, bias_grad
    code.emit(channels.finish_sums, *operands, writes=[weight_grad, bias_grad], items=1)


def batch_norm_grad(
    code: Assembler, out: Variable, grad: Variable, x: Variable, *inputs: Variable
) -> None:
    mean, inverse_std, scale, *sums = inputs
    factors = [Variable(mean.shape, False), Variable(mean.shape, False)]
    operands = mean.size, x.size // mean.size, inverse_std, scale, *sums, *factors
    code.emit(channels.norm_grad_factors, *operands, writes=factors, items=1)
    _affine(code, out, x, mean, *factors, grad, scale, False)


def fixed_batch_norm_grad(code: Assembler, out: Variable, grad: Variable, scale: Variable) -> None:
    _affine(code, out, grad, None, scale, None, None, None, False)


def _affine(code: Assembler, y: Variable, x: Variable, *terms: Any) -> None:
    code.emit(channels.affine, Each(pixel_count(x)), x.shape[1], x, *terms, y, writes=[y])


def _sums(code: Assembler, a: Variable, b: Variable | None) -> tuple[Any, ...]:
    """Sum `a` and `a * b` for each chunk. Returns the operands with which to finish the sums."""
    totals = accumulator(code, 4 * a.shape[1])  # (2, C) in float64
    code.emit(
        channels.channel_sums, Each(pixel_count(a)), a.shape[1], a, b, totals, writes=[totals]
    )
    return a.shape[1], totals, code.chunks, totals.size // 2

"""Sums and scalings per channel of `(pixels, C)`, for biases, BatchNorm and GroupNorm."""

from __future__ import annotations

import numpy as np

from minidl.backend.numba.intrinsics import is_given
from minidl.backend.numba.jit import Doubles, Floats
from minidl.backend.numba.lanes import (
    WIDTH,
    at_least,
    filled,
    load,
    multiply_add,
    store,
    widened,
    zeros,
)


def channel_sums(pixels: int, channels: int, a: Floats, b: Floats, totals: Doubles) -> None:
    """Add each channel's sums of `a` and of `a * b` to `totals`, `(2, C)`. Float32 would drift."""
    zero = zeros(WIDTH)
    wide = widened(zero)
    for c in range(0, channels, WIDTH):
        count = channels - c
        sums, products = load(wide, totals, c, count), load(wide, totals, channels + c, count)
        for position in range(c, pixels * channels, channels):
            value = widened(load(zero, a, position, count))
            sums = sums + value
            if is_given(b):
                products = multiply_add(value, widened(load(zero, b, position, count)), products)
        store(sums, totals, c, count)
        store(products, totals, channels + c, count)


def finish_moments(
    channels: int,
    totals: Doubles,
    chunks: int,
    step: int,
    group: int,
    count: int,
    mean: Floats,
    variance: Floats,
) -> None:
    """The moments of each `group` of channels, from each chunk's sums of `count` x and x * x."""
    for first in range(0, channels, group):
        sums = squares = 0.0
        for c in range(first, first + group):
            for chunk in range(chunks):
                sums += totals[chunk * step + c] / (group * count)
                squares += totals[chunk * step + channels + c] / (group * count)
        spread = squares - sums * sums
        for c in range(first, first + group):
            mean[c], variance[c] = sums, 0.0 if spread < 0 else spread


def finish_sums(
    channels: int,
    totals: Doubles,
    chunks: int,
    step: int,
    mean: Floats,
    inverse_std: Floats,
    weight_grad: Floats,
    bias_grad: Floats,
) -> None:
    """The bias's gradient, and BatchNorm's weight's, from the sums of `grad` and `grad * x`."""
    for c in range(channels):
        sums = products = 0.0
        for chunk in range(chunks):
            sums += totals[chunk * step + c]
            products += totals[chunk * step + channels + c]
        bias_grad[c] = sums
        if is_given(weight_grad):
            weight_grad[c] = (products - mean[c] * sums) * inverse_std[c]


def norm_scale(
    channels: int, variance: Floats, weight: Floats, eps: Floats, inverse_std: Floats, scale: Floats
) -> None:
    """`1 / sqrt(variance + eps)`, and the weight times that."""
    for c in range(channels):
        inverse_std[c] = 1 / np.sqrt(variance[c] + eps[0])
        scale[c] = weight[c] * inverse_std[c]


def norm_grad_factors(
    channels: int,
    group: int,
    count: int,
    inverse_std: Floats,
    weight: Floats,
    weight_grad: Floats,
    bias_grad: Floats,
    factor: Floats,
    shift: Floats,
    scale: Floats,
) -> None:
    """The input's gradient is `(x - mean) * factor + shift + grad * scale`.

    The first two terms come through the statistics, which a `group` of channels shares.
    """
    for first in range(0, channels, group):
        through_variance = through_mean = 0.0
        for c in range(first, first + group):
            scale[c] = weight[c] * inverse_std[c]
            through_variance -= scale[c] * weight_grad[c] * inverse_std[c] / (group * count)
            through_mean -= scale[c] * bias_grad[c] / (group * count)
        for c in range(first, first + group):
            factor[c], shift[c] = through_variance, through_mean


def fold_batch_norm(
    filters: int,
    depth: int,
    weight: Floats,
    mean: Floats,
    scale: Floats,
    shift: Floats,
    bias: Floats,
    new_weight: Floats,
    new_bias: Floats,
) -> None:
    """The weight and the bias that also do the BatchNorm after them."""
    for f in range(filters):
        new_bias[f] = ((bias[f] if is_given(bias) else 0) - mean[f]) * scale[f] + shift[f]
        for k in range(f * depth, (f + 1) * depth):
            new_weight[k] = weight[k] * scale[f]


def affine(
    pixels: int,
    channels: int,
    x: Floats,
    mean: Floats,
    scale: Floats,
    bias: Floats,
    other: Floats,
    other_scale: Floats,
    has_relu: int,
    y: Floats,
) -> None:
    """`(x - mean) * scale + bias`, and `+ other * other_scale` if that is given."""
    zero = zeros(WIDTH)
    floor = zero if has_relu else filled(zero, np.float32(-np.inf))
    for c in range(0, channels, WIDTH):
        count = channels - c
        centre, factor = load(zero, mean, c, count), load(zero, scale, c, count)
        shift = load(zero, bias, c, count)
        other_factor = load(zero, other_scale, c, count) if is_given(other) else zero
        for position in range(c, pixels * channels, channels):
            value = multiply_add(load(zero, x, position, count) - centre, factor, shift)
            if is_given(other):
                value = multiply_add(load(zero, other, position, count), other_factor, value)
            store(at_least(value, floor), y, position, count)

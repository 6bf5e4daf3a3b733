"""GroupNorm, one image at a time. Sums are `(2, C)`, as `channels.channel_sums` makes them."""

from __future__ import annotations

import numpy as np

from minidl.backend.numba.intrinsics import at, is_given, on_stack
from minidl.backend.numba.jit import Doubles, Floats
from minidl.backend.numba.lanes import WIDTH, load, multiply_add, store_all, widened, zeros


def group_moments(
    channels: int,
    size: int,
    pixels: int,
    sums: Doubles,
    eps: Floats,
    mean: Floats,
    inverse_std: Floats,
) -> None:
    """For each channel, the mean and `1 / std` of its group of `size` channels."""
    for first in range(0, channels, size):
        average = squares = 0.0
        for c in range(first, first + size):
            average += sums[c] / (size * pixels)
            squares += sums[channels + c] / (size * pixels)
        spread = squares - average * average
        inverse = 1 / np.sqrt((0.0 if spread < 0 else spread) + eps[0])
        for c in range(first, first + size):
            mean[c], inverse_std[c] = average, inverse


def multiply(count: int, a: Floats, b: Floats, out: Floats) -> None:
    """`a * b`."""
    for i in range(count):
        out[i] = a[i] * b[i]


def group_grad_factors(
    channels: int,
    size: int,
    pixels: int,
    inverse_std: Floats,
    scale: Floats,
    weight_grad: Floats,
    bias_grad: Floats,
    factor: Floats,
    shift: Floats,
) -> None:
    """What reaches the input through its group's statistics is `(x - mean) * factor + shift`."""
    for first in range(0, channels, size):
        through_variance = through_mean = 0.0
        for c in range(first, first + size):
            through_variance -= scale[c] * weight_grad[c] * inverse_std[c] / (size * pixels)
            through_mean -= scale[c] * bias_grad[c] / (size * pixels)
        for c in range(first, first + size):
            factor[c], shift[c] = through_variance, through_mean


def plane_sums(pixels: int, channels: int, a: Floats, b: Floats, totals: Doubles) -> None:
    """`channels.channel_sums` for memory that is `(C, pixels)`."""
    zero, lanes = zeros(WIDTH), on_stack(totals, WIDTH)
    for c in range(channels):
        sums = products = widened(zero)
        stop = (c + 1) * pixels
        for position in range(c * pixels, stop, WIDTH):
            value = widened(load(zero, a, position, stop - position))
            sums = sums + value
            products = multiply_add(
                value, widened(load(zero, b, position, stop - position)), products
            )
        for side in range(2):
            store_all(products if side else sums, lanes, 0)
            total = 0.0
            for lane in range(WIDTH):
                total += lanes[lane]
            totals[side * channels + c] += total


def plane_affine(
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
    """`channels.affine` for memory that is `(C, pixels)`, and without a ReLU."""
    for c in range(channels):
        source, target = at(x, c * pixels), at(y, c * pixels)
        centre, factor, shift = mean[c], scale[c], bias[c]
        if is_given(other):
            more, weight = at(other, c * pixels), other_scale[c]
            for i in range(pixels):
                target[i] = (source[i] - centre) * factor + shift + more[i] * weight
        else:
            for i in range(pixels):
                target[i] = (source[i] - centre) * factor + shift

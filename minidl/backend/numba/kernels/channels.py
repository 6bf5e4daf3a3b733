"""Sums along either axis of `(pixels, C)`, and what the norms and the softmax make of them."""

import numpy as np

from minidl.backend.numba import lanes as simd
from minidl.backend.numba.intrinsics import at, is_given, on_stack
from minidl.backend.numba.jit import Doubles, Floats
from minidl.backend.numba.kernels.formulas import exp, run_code, write_code
from minidl.backend.numba.lanes import WIDTH, at_least, filled, load, store, store_all, zeros

EXP, EXP_NUMBERS = write_code(exp)
LONGEST_SUM = 32 * WIDTH  # in float32
Totals = tuple[int, Doubles, int, int]  # the channels, their sums, the chunks, and a chunk's step


def channel_sums(pixels: int, channels: int, a: Floats, b: Floats, totals: Doubles) -> None:
    """Add each channel's sums of `a` and of `a * b` to `totals`, `(2, C)`. Float32 would drift."""
    zero = zeros(WIDTH)
    wide = simd.widened(zero)
    for c in range(0, channels, WIDTH):
        count = channels - c
        sums, products = load(wide, totals, c, count), load(wide, totals, channels + c, count)
        for position in range(c, pixels * channels, channels):
            value = simd.widened(load(zero, a, position, count))
            sums = sums + value
            if is_given(b):
                factor = simd.widened(load(zero, b, position, count))
                products = simd.multiply_add(value, factor, products)
        store(sums, totals, c, count)
        store(products, totals, channels + c, count)


def row_sums(rows: int, length: int, x: Floats, out: Floats) -> None:
    """The sum along each row of `x`."""
    zero = zeros(WIDTH)
    for row in range(rows):
        end, wide = (row + 1) * length, 0.0
        for start in range(row * length, end, LONGEST_SUM):
            sums = zero
            for i in range(start, min(start + LONGEST_SUM, end), WIDTH):
                sums = sums + load(zero, x, i, end - i)
            wide += simd.total(sums)
        out[row] = wide


def softmax(rows: int, length: int, numbers: Floats, x: Floats, y: Floats) -> None:
    """Along each row, less its greatest score. A NaN reaches its whole row through the sum."""
    zero, lanes = zeros(WIDTH), on_stack(x, WIDTH)
    lowest = filled(zero, np.float32(-np.inf))
    for row in range(rows):
        source, target = at(x, row * length), at(y, row * length)
        greatest = lowest
        for i in range(0, length, WIDTH):
            greatest = at_least(greatest, load(lowest, source, i, length - i))
        store_all(greatest, lanes, 0)
        top = lanes[0]
        for lane in range(1, WIDTH):
            top = max(top, lanes[lane])

        greatest, sums = filled(zero, top), zero
        for i in range(0, length, WIDTH):
            powers = run_code((load(lowest, source, i, length - i) - greatest,), numbers, EXP)
            store(powers, target, i, length - i)
            sums = sums + powers
        divisor = simd.total(sums)
        for i in range(length):
            target[i] /= divisor


def finish_moments(found: Totals, count: int, mean: Floats, variance: Floats) -> None:
    """From each chunk's sums of `count` x and x * x."""
    channels, totals, chunks, step = found
    for c in range(channels):
        sums = squares = 0.0
        for chunk in range(chunks):
            sums += totals[chunk * step + c] / count
            squares += totals[chunk * step + channels + c] / count
        spread = squares - sums * sums
        mean[c], variance[c] = sums, 0.0 if spread < 0 else spread


def finish_sums(
    found: Totals, mean: Floats, inverse_std: Floats, weight_grad: Floats, bias_grad: Floats
) -> None:
    """Over the chunks, the sums of `grad` and, if wanted, of `grad` times the normalised `x`."""
    channels, totals, chunks, step = found
    for c in range(channels):
        sums = products = 0.0
        for chunk in range(chunks):
            sums += totals[chunk * step + c]
            products += totals[chunk * step + channels + c]
        bias_grad[c] = sums
        if is_given(weight_grad):
            weight_grad[c] = (products - mean[c] * sums) * inverse_std[c]

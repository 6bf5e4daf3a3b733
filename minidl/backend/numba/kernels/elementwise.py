"""Kernels on flat memory, most of them one loop that Numba vectorises by itself."""

from __future__ import annotations

import numpy as np

from minidl.backend.numba.intrinsics import at
from minidl.backend.numba.jit import Floats, Ints, Kernel
from minidl.backend.numba.lanes import WIDTH, at_least, filled, load, store, zeros

TILE = 16  # floats in a cache line


def clear(count: int, x: Floats) -> None:
    """`x = 0`."""
    for i in range(count):
        x[i] = 0


def gate(count: int, x: Floats, y: Floats, out: Floats) -> None:
    """`x`, but zero where `y` is not positive: a ReLU if `y` is `x`, and otherwise its gradient."""
    for i in range(count):
        value = x[i]
        out[i] = np.float32(0) if y[i] <= 0 else value


def arithmetic(operator: int) -> Kernel:
    """`a + b`, `a - b`, `a * b` or `a / b`, for an `operator` from 0 to 3, and perhaps a ReLU."""

    def combine(
        images: int,
        pixels: int,
        channels: int,
        a: Floats,
        b: Floats,
        steps: Ints,
        has_relu: int,
        out: Floats,
    ) -> None:
        """`steps` has each operand's step by image, by pixel and by channel. The last is 1 or 0."""
        zero, has_a_run, has_b_run = zeros(WIDTH), steps[2], steps[5]
        floor = zero if has_relu else filled(zero, np.float32(-np.inf))
        for n in range(images):
            for p in range(pixels):
                left, right = at(a, n * steps[0] + p * steps[1]), at(b, n * steps[3] + p * steps[4])
                first, second = filled(zero, left[0]), filled(zero, right[0])
                for c in range(0, channels, WIDTH):
                    x = load(zero, left, c, channels - c) if has_a_run else first
                    y = load(zero, right, c, channels - c) if has_b_run else second
                    if operator < 2:
                        value = x + y if operator == 0 else x - y
                    else:
                        value = x * y if operator == 2 else x / y
                    position = (n * pixels + p) * channels + c
                    store(at_least(value, floor), out, position, channels - c)

    return combine


def copy_runs(runs: int, length: int, x: Floats, x_step: int, out: Floats, out_step: int) -> None:
    """Copy `runs` of one `length`, which start a step apart on each side."""
    for run in range(runs):
        source, target = at(x, run * x_step), at(out, run * out_step)
        for i in range(length):
            target[i] = source[i]


def permute(
    count: int, x: Floats, sizes: Ints, steps: Ints, chunks: int, step: int, out: Floats
) -> None:
    """Fill a dense `(count, *sizes)` from `x`, whose axes have `steps`, adding up its chunks."""
    rows, columns, column_step = sizes[0], sizes[1], steps[2]
    width = TILE if column_step >= TILE else columns
    for first in range(0, count, TILE):  # in tiles, so that each line of `x` is fetched only once
        for left in range(0, columns, width):
            length = min(width, columns - left)
            for j in range(rows):
                for i in range(first, min(first + TILE, count)):
                    source = at(x, i * steps[0] + j * steps[1] + left * column_step)
                    target = at(out, (i * rows + j) * columns + left)
                    for k in range(length):
                        target[k] = source[k * column_step]
                    for chunk in range(1, chunks):
                        for k in range(length):
                            target[k] += source[chunk * step + k * column_step]


def sgd_step(count: int, numbers: Floats, param: Floats, grad: Floats, velocity: Floats) -> None:
    """`Backend.sgd_step`."""
    lr, momentum, grad_weight = numbers[0], numbers[1], numbers[2]
    for i in range(count):
        velocity[i] = speed = momentum * velocity[i] + grad_weight * grad[i]
        param[i] -= lr * speed


def adam_step(
    count: int, numbers: Floats, param: Floats, grad: Floats, means: Floats, squares: Floats
) -> None:
    """`Backend.adam_step`."""
    mean_weight, square_weight = numbers[0], numbers[1]  # each is 1 - beta
    step_size, eps, decay = numbers[2], numbers[3], numbers[4]
    for i in range(count):
        g = grad[i]
        means[i] = mean = means[i] + mean_weight * (g - means[i])
        squares[i] = square = squares[i] + square_weight * (g * g - squares[i])
        param[i] = param[i] * decay - step_size * mean / (np.sqrt(square) + eps)

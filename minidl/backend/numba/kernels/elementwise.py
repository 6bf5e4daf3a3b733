"""Kernels on flat memory, each one loop that Numba vectorises by itself."""

from __future__ import annotations

import numpy as np

from minidl.backend.numba.intrinsics import at
from minidl.backend.numba.jit import Floats, Ints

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


def add(count: int, a: Floats, b: Floats, has_relu: int, out: Floats) -> None:
    """`a + b`, and perhaps a ReLU."""
    floor = np.float32(0 if has_relu else -np.inf)
    for i in range(count):
        value = a[i] + b[i]
        out[i] = floor if value < floor else value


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


def mix_offsets(
    rows: int, columns: int, x: Floats, old: int, new: int, matrix: Ints, out: Floats
) -> None:
    """`(rows, columns, old)` to `(columns, rows, new)`, summing the entries that `matrix` marks."""
    for i in range(rows * columns * new):
        out[i] = 0
    for entry in range(old * new):
        if matrix[entry]:
            for i in range(rows):
                source = at(x, i * columns * old + entry // new)
                target = at(out, i * new + entry % new)
                for j in range(columns):
                    target[j * rows * new] += source[j * old]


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

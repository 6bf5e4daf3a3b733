"""Kernels on flat memory, most of them one loop that Numba vectorises by itself."""

import numpy as np

from minidl.backend.numba.intrinsics import at
from minidl.backend.numba.jit import Floats, Ints, Words

TILE = 16  # floats in a cache line
BLOCK = 1024  # elements: the unit in which threads divide a weight


def clear(count: int, x: Floats) -> None:
    """`x = 0`."""
    for i in range(count):
        x[i] = 0


def permute(
    count: int, rows: int, columns: int, x: Floats, out: Floats, steps: Ints, chunks: int, step: int
) -> None:
    """Copy `(count, rows, columns)`, with three `steps` for `x` and three for `out`.

    If `x` has several `chunks` that lie a `step` apart, they are added up.
    """
    column_step, out_step = steps[2], steps[5]
    width = TILE if column_step >= TILE else columns
    for first in range(0, count, TILE):  # in tiles, so that each line of `x` is fetched only once
        for left in range(0, columns, width):
            length = min(width, columns - left)
            for j in range(rows):
                for i in range(first, min(first + TILE, count)):
                    source = at(x, i * steps[0] + j * steps[1] + left * column_step)
                    target = at(out, i * steps[3] + j * steps[4] + left * out_step)
                    for k in range(length):
                        target[k * out_step] = source[k * column_step]
                    for chunk in range(1, chunks):
                        for k in range(length):
                            target[k * out_step] += source[chunk * step + k * column_step]


def watch(count: int, x: Words, keys: Ints, checksums: Ints, has_changed: Ints) -> None:
    """Update each block's checksum: the sum of its elements' bits, each times a random key."""
    for block in range(-(-count // BLOCK)):
        words, total = at(x, block * BLOCK), 0
        for i in range(min(BLOCK, count - block * BLOCK)):
            total += np.int64(words[i]) * (keys[i] & 0xFFFFFFFF)
        if checksums[block] != total:
            checksums[block], has_changed[0] = total, 1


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

"""Kernels on flat memory, most of them one loop that Numba vectorises by itself."""

import numpy as np

from minidl.backend.numba.intrinsics import at, on_stack
from minidl.backend.numba.jit import Floats, Ints, Words
from minidl.backend.numba.lanes import WIDTH, load, load_all, store, store_all, transpose, zeros

Block = tuple[int, int, int, Ints]  # its sizes, and their three steps in one array and the other
SQUARE = WIDTH * WIDTH
BLOCK = 1024  # elements: the unit in which threads divide a weight


def clear(count: int, x: Floats) -> None:
    """`x = 0`."""
    for i in range(count):
        x[i] = 0


def permute(block: Block, x: Floats, out: Floats, chunks: int, step: int) -> None:
    """Copy a block of three axes. If `x` has `chunks` that lie a `step` apart, they are added up.

    If `x` is dense along the rows and `out` along the columns, squares are turned in registers.
    """
    planes, rows, columns, steps = block
    zero, square = zeros(WIDTH), on_stack(x, SQUARE)
    side = WIDTH if steps[1] == steps[5] == 1 else 1
    for plane in range(planes):
        for left in range(0, columns, side):
            for top in range(0, rows, side):
                source = at(x, plane * steps[0] + top * steps[1] + left * steps[2])
                target = at(out, plane * steps[3] + top * steps[4] + left * steps[5])
                height, width = min(side, rows - top), min(side, columns - left)
                for k in range(width):
                    line = load(zero, source, k * steps[2], height)
                    for chunk in range(1, chunks):
                        line = line + load(zero, source, chunk * step + k * steps[2], height)
                    store_all(line, square, k * WIDTH)
                if side > 1:
                    transpose(square)
                for i in range(height):
                    store(load_all(zero, square, i * WIDTH), target, i * steps[4], width)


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

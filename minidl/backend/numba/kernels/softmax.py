"""The softmax and cross-entropy. The greatest score is taken off first, so no `exp` overflows."""

import numpy as np

from minidl.backend.numba.intrinsics import at, is_given, on_stack
from minidl.backend.numba.jit import Floats
from minidl.backend.numba.kernels.formulas import exp, run_code, write_code
from minidl.backend.numba.lanes import (
    WIDTH,
    at_least,
    filled,
    if_equal,
    load,
    load_all,
    store,
    store_all,
    total,
    zeros,
)

EXP, EXP_NUMBERS = write_code(exp)
Scores = tuple[int, int, int, Floats, Floats]  # three sizes, `EXP_NUMBERS`, and the scores


def softmax(rows: int, length: int, numbers: Floats, x: Floats, y: Floats) -> None:
    """Along each row of a dense matrix. A NaN reaches its whole row through the sum."""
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
        divisor = total(sums)
        for i in range(length):
            target[i] /= divisor


def cross_entropy(scores: Scores, targets: Floats, grad: Floats, out: Floats) -> None:
    """The losses of `count` samples, or with their `grad` the gradient for the scores.

    The lanes run over the samples, and each class is a row that starts a `step` after the last.
    """
    count, classes, step, numbers, logits = scores
    zero, lanes = zeros(WIDTH), on_stack(out, WIDTH)
    for i in range(0, count, WIDTH):
        rest, stop = count - i, i + classes * step
        greatest = filled(zero, np.float32(-np.inf))
        for j in range(i, stop, step):
            greatest = at_least(greatest, load(zero, logits, j, rest))
        sums = weights = zero
        for j in range(i, stop, step):
            powers = run_code((load(zero, logits, j, rest) - greatest,), numbers, EXP)
            sums, weights = sums + powers, weights + load(zero, targets, j, rest)
            if is_given(grad):
                store(powers, out, j, rest)

        if is_given(grad):
            factor, scale = weights / sums, load(zero, grad, i, rest)
            for j in range(i, stop, step):
                error = load(zero, out, j, rest) * factor - load(zero, targets, j, rest)
                store(error * scale, out, j, rest)
            continue
        store_all(sums, lanes, 0)
        for lane in range(WIDTH):
            lanes[lane] = np.log(lanes[lane])
        logs, loss = load_all(zero, lanes, 0), zero
        for j in range(i, stop, step):  # a score of -inf costs nothing unless it is a target
            target, shifted = load(zero, targets, j, rest), load(zero, logits, j, rest) - greatest
            loss = loss + if_equal(target, zero, zero, target * (logs - shifted))
        store(loss, out, i, rest)

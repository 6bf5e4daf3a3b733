"""Activations and optimiser steps on flat arrays, each in one pass that Numba vectorises."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.base import Array
from minidl.backend.compiled.jit import kernel
from minidl.backend.tuned.blocks import share_rows


def relu(x: Array, out: Array) -> None:
    """Fill `out` with `max(x, 0)`."""
    share_rows(_gate, [x, x, out])


def relu_grad(grad: Array, y: Array, out: Array) -> None:
    """Fill `out` with `grad`, but with zero where `y` is zero."""
    share_rows(_gate, [grad, y, out])


@kernel
def _gate(values: Array, gate: Array, out: Array) -> None:
    for i in range(len(out)):
        value = values[i]
        out[i] = np.float32(0) if gate[i] <= 0 else value


def sgd_step(
    param: Array, grad: Array, velocity: Array, lr: float, momentum: float, share: float
) -> None:
    """The textbook's step."""
    share_rows(_sgd, [param, grad, velocity], lr, momentum, share)


@kernel
def _sgd(param: Array, grad: Array, velocity: Array, lr: Any, momentum: Any, share: Any) -> None:
    rate, decay, part = np.float32(lr), np.float32(momentum), np.float32(share)
    for i in range(len(param)):
        velocity[i] = speed = decay * velocity[i] + part * grad[i]
        param[i] -= rate * speed


def adam_step(
    param: Array,
    grad: Array,
    moments: Sequence[Array],
    betas: Sequence[float],
    step_size: float,
    eps: float,
    shrink: float,
) -> None:
    """The textbook's step."""
    share_rows(_adam, [param, grad, *moments], 1 - betas[0], 1 - betas[1], step_size, eps, shrink)


@kernel
def _adam(param: Array, grad: Array, means: Array, squares: Array, *numbers: Any) -> None:
    mean_share, square_share = np.float32(numbers[0]), np.float32(numbers[1])
    step_size, eps, shrink = np.float32(numbers[2]), np.float32(numbers[3]), np.float32(numbers[4])
    for i in range(len(param)):
        slope = grad[i]
        means[i] = mean = means[i] + mean_share * (slope - means[i])
        squares[i] = square = squares[i] + square_share * (slope * slope - squares[i])
        param[i] = param[i] * shrink - step_size * mean / (np.sqrt(square) + eps)

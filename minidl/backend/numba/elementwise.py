"""Activations and optimiser steps on flat arrays, each in one pass that Numba vectorises."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu.blocks import in_row_chunks
from minidl.backend.numba.jit import kernel


def relu(x: Array, out: Array) -> None:
    """Fill `out` with `max(x, 0)`."""
    in_row_chunks(_gate, [x, x, out])


def relu_grad(grad: Array, y: Array, out: Array) -> None:
    """Fill `out` with `grad`, but with zero where `y` is zero."""
    in_row_chunks(_gate, [grad, y, out])


@kernel
def _gate(values: Array, gate: Array, out: Array) -> None:
    for i in range(len(out)):
        value = values[i]
        out[i] = np.float32(0) if gate[i] <= 0 else value


def sgd_step(
    param: Array, grad: Array, velocity: Array, lr: float, momentum: float, weight: float
) -> None:
    """The textbook's step."""
    in_row_chunks(_sgd, [param, grad, velocity], lr, momentum, weight)


@kernel
def _sgd(param: Array, grad: Array, velocity: Array, lr: Any, momentum: Any, weight: Any) -> None:
    rate, decay, part = np.float32(lr), np.float32(momentum), np.float32(weight)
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
    decay: float,
) -> None:
    """The textbook's step."""
    in_row_chunks(_adam, [param, grad, *moments], 1 - betas[0], 1 - betas[1], step_size, eps, decay)


@kernel
def _adam(param: Array, grad: Array, means: Array, squares: Array, *numbers: Any) -> None:
    mean_weight, square_weight = np.float32(numbers[0]), np.float32(numbers[1])
    step_size, eps, decay = np.float32(numbers[2]), np.float32(numbers[3]), np.float32(numbers[4])
    for i in range(len(param)):
        gradient = grad[i]
        means[i] = mean = means[i] + mean_weight * (gradient - means[i])
        squares[i] = square = squares[i] + square_weight * (gradient * gradient - squares[i])
        param[i] = param[i] * decay - step_size * mean / (np.sqrt(square) + eps)

"""Activations and cross-entropy, in place where that saves a pass."""

import functools
from collections.abc import Callable

import numpy as np

from minidl.backend.base import Backend
from minidl.backend.numpy.blocks import in_blocks, in_threads
from minidl.core import Array
from minidl.core.formulas import Formula, Math, approximate_erf, erf_by_exp, sigmoid_by_exp

TEMPORARIES = 4  # of an activation's formula at one time, roughly
_ZEROS = np.zeros(1 << 20, np.uint8)


def relu(x: Array, out: Array) -> None:
    """Fill `out` with `max(x, 0)`."""
    zeros = _ZEROS.view(x.dtype)  # NumPy's maximum is vectorised for two arrays, not for a number
    for start in range(0, len(x), len(zeros)):
        part = slice(start, start + len(zeros))
        np.maximum(x[part], zeros[: len(x) - start], out=out[part])


def relu_grad(grad: Array, y: Array, out: Array) -> None:
    """Fill `out` with `grad`, but with zero where `y` is zero."""
    integers = f"i{grad.itemsize}"  # as integers, times zero is zero even for NaN

    def block(part: slice) -> None:
        is_open = (y[part] != 0).view(np.int8)
        np.multiply(grad[part].view(integers), is_open, out=out[part].view(integers))

    in_blocks(block, len(y), 3 * y.itemsize)


def activation(formula: Formula, x: Array, out: Array) -> None:
    """Fill `out` with the formula's values."""
    _in_pieces(lambda m, at: np.copyto(out[at], formula.value(m, x[at])), x)


def activation_grad(formula: Formula, grad: Array, x: Array, out: Array) -> None:
    """Fill `out` with `grad` times the formula's derivative."""
    _in_pieces(lambda m, at: np.multiply(grad[at], formula.derivative(m, x[at]), out[at]), x)


def _in_pieces(work: Callable[[Math, slice], object], x: Array) -> None:
    """A piece's temporary arrays stay in cache, and need no new memory from the system."""
    fast_erf = erf if x.dtype == np.float64 else functools.partial(erf_by_exp, np.exp)
    math = Math(np.exp, np.log1p, fast_erf, functools.partial(sigmoid_by_exp, np.exp), np.where)
    with np.errstate(over="ignore"):  # an overflow in the sigmoid rightly gives zero
        in_threads(functools.partial(work, math), len(x), x.itemsize * TEMPORARIES)


def erf(x: Array) -> Array:
    """The error function: exact in float64, and otherwise as exact as float32 can show."""
    if x.dtype == np.float64:
        return Backend().erf(x)
    return approximate_erf(x.astype(np.float32, copy=False), np.tanh).astype(x.dtype, copy=False)


# Cross-entropy of many samples with few classes, as in segmentation: `(classes, samples)`

MOST_CLASSES = 64  # a longer sum in float32 would drift


def cross_entropy(logits: Array, targets: Array) -> Array:
    """`Backend.cross_entropy`, for finite scores."""
    shifted = logits - logits.max(axis=0)
    picked = np.einsum("cn,cn->n", targets, shifted)
    total = np.exp(shifted, out=shifted).sum(axis=0)
    return np.log(total, out=total) * targets.sum(axis=0) - picked


def cross_entropy_grad(grad: Array, logits: Array, targets: Array) -> Array:
    """`Backend.cross_entropy_grad`."""
    out = logits - logits.max(axis=0)
    np.exp(out, out=out)
    out *= targets.sum(axis=0) / out.sum(axis=0)
    out -= targets
    out *= grad
    return out

"""Kernels for a plan on one small image, where Python takes longer than the arithmetic.

With no batch to put last, memory is row-major and convolution is the textbook's.
"""

import functools
import math
from typing import Any

import numpy as np

from minidl.backend.base import Backend, TunedBackend
from minidl.backend.numpy import blas, layout
from minidl.backend.numpy.pooling import LONGEST_SUM
from minidl.backend.program import Program, Runner
from minidl.core import Array, Window, per_channel

MOST_ELEMENTS = 1 << 22  # of one layer's columns
MOST_MULTIPLY_ADDS = 1 << 25  # in one layer. For fewer, BLAS's threads wait more than they work


def is_supported(program: Program) -> bool:
    """Whether `program` has one small image, and no backward pass will need its values."""
    for call in program.calls:
        channels = max(x.shape[1] for x in (call.inputs[0], call.outputs[0])) if call.window else 0
        columns = channels * call.window.channel_cells if call.window else 0
        is_argmax_kept = call.kernel == "max_pool" and call.outputs[1] in program.outputs
        if columns > MOST_ELEMENTS or call.multiply_adds > MOST_MULTIPLY_ADDS or is_argmax_kept:
            return False
    return program.batch == 1 and not program.private


class OneThread(Runner):
    def __call__(self, *inputs: Any) -> list[Any]:
        with blas.limited(1):
            return super().__call__(*inputs)


class RowMajor(TunedBackend):
    conv, conv_input_grad = Backend.conv, Backend.conv_input_grad
    batch_norm, matmul = Backend.batch_norm, Backend.matmul

    def finish(self, y: Array, bias: Array, relu: bool) -> Array:
        if bias is not None:
            y += per_channel(bias, y)
        # NumPy's maximum is vectorised for two arrays, not for a number.
        return np.maximum(y, np.zeros(y.shape, y.dtype), out=y) if relu else y

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        x = _padded(x, window, pad_value)
        steps = list(zip(window.axes, x.strides[2:], strict=True))
        strides = [a.dilation * step for a, step in steps] + [a.stride * step for a, step in steps]
        shape = *x.shape[:2], *window.kernel_size, *window.output_size
        view: Array = np.ndarray(shape, x.dtype, x, 0, (*x.strides[:2], *strides))
        cols = view if view.flags.c_contiguous else np.empty(shape, x.dtype)
        if cols is not view:  # a 1 x 1 kernel at stride 1 needs no copy
            np.copyto(*layout.as_runs(cols, view))
        return cols.reshape(*x.shape[:2], window.cells, *window.output_size)

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        return _pool(np.maximum, _padded(x, window, -math.inf), window), None

    def sum_pool(self, x: Array, window: Window) -> Array:
        if max(window.kernel_size) > LONGEST_SUM:
            return super().sum_pool(x, window)
        return _pool(np.add, _padded(x, window, 0), window)


def _padded(x: Array, window: Window, value: float) -> Array:
    if not window.is_padded:
        return np.ascontiguousarray(x)
    sides = list(zip(window.input_size, window.margins, strict=True))
    padded: Array = np.full([*x.shape[:2], *(n + sum(pair) for n, pair in sides)], value, x.dtype)
    padded[..., *[slice(before, before + n) for n, (before, _) in sides]] = x
    return padded


def _pool(combine: np.ufunc, x: Array, window: Window) -> Array:
    """Along one axis after the other, which takes kH + kW passes in place of kH * kW."""
    for number, axis in enumerate(window.axes, start=2):
        starts = range(0, axis.kernel * axis.dilation, axis.dilation)
        cuts = [slice(start, start + axis.windows * axis.stride, axis.stride) for start in starts]
        x = functools.reduce(combine, [x[*[slice(None)] * number, cut] for cut in cuts])
    return x if window.kernel_size[-1] > 1 else x.copy()  # the epilogue writes in place

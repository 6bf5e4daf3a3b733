"""Runs a program on one image, where Python would take longer than the arithmetic.

Every buffer and every view is made once, so a kernel is only a few calls into NumPy. With no batch
to put last, memory is row-major, `(1, C, *size)`, and convolution is the textbook's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.backend.base import Backend
from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numpy import blas, layout
from minidl.backend.numpy.pooling import LONGEST_SUM
from minidl.backend.program import Program, Runner, Variable, program_of
from minidl.core.kernels import Array
from minidl.core.window import Window, span

MOST_ELEMENTS = 1 << 22  # of all the results, or of one layer's columns
LEAST_SHARED = 1 << 25  # multiply-adds. For fewer, BLAS's threads wait more than they work

# The other kernels run as they do for a batch.
_KERNELS = "conv", "conv_input_grad", "linear", "max_pool", "sum_pool", "batch_norm", "reshape"
_ARITHMETIC = "add", "subtract", "multiply", "divide"


def is_supported(program: Program) -> bool:
    """Whether `program` has one small image, and no backward pass will need its values."""
    images = {x for call in program.calls for x in (*call.inputs, *call.outputs) if x.per_image}
    argmaxes = {call.outputs[1] for call in program.calls if call.kernel == "max_pool"}
    is_small = 0 < max(sum(x.size for x in images), _most_columns(program)) <= MOST_ELEMENTS
    is_needed = program.private or argmaxes.intersection(program.outputs)
    return program.batch == 1 and is_small and not is_needed


def _most_columns(program: Program) -> int:
    """The elements of the largest im2col matrix."""
    sizes = [0]
    for call in program.calls:
        if window := call.window:
            image = call.outputs[0] if call.kernel == "conv_input_grad" else call.inputs[0]
            sizes.append(image.shape[1] * window.channel_cells)
    return max(sizes)


class OneImage:
    """Threads that call at the same time each get a workspace of their own."""

    def __init__(self, program: Program, backend: Backend, dtype: Any) -> None:
        self.program, self._new = program, partial(_Workspace, program, backend, dtype)
        self._idle = [self._new()]
        self.nbytes = self._idle[0].nbytes
        self._is_small = all(call.multiply_adds < LEAST_SHARED for call in program.calls)

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new()
        with blas.limited(1 if self._is_small else get_num_threads()):
            outputs = workspace.run(inputs)
        self._idle.append(workspace)
        return outputs


class _Workspace:
    """A program's buffers, and the `steps` that fill them. Each kernel's method adds its steps."""

    def __init__(self, program: Program, backend: Backend, dtype: Any) -> None:
        self.program, self.dtype, self.nbytes = program, dtype, 0
        self.steps: list[Callable[[], Any]] = []
        self.shared: dict[Variable, Array] = {}  # the weights, and what is computed from them
        variables = [*program.inputs, *(y for call in program.calls for y in call.outputs)]
        self.images = {x: self._full(x.shape) for x in variables if x.per_image}
        self.scratch = self._full([_most_columns(program)])
        self.zeros = self._full([max(x.size for x in self.images)])
        for call in program.calls:
            y, window = self.images.get(call.outputs[0]), call.window
            if call.kernel in _ARITHMETIC:
                self._add_step(self._arithmetic, getattr(np, call.kernel), *call.operands, y)
            elif call.kernel in _KERNELS and not (window and max(window.kernel_size) > LONGEST_SUM):
                operands = [self.images.get(x, x) for x in call.operands]
                getattr(self, call.kernel)(y, *operands, *call.settings)
            else:
                alone = program_of([call], call.outputs)
                self._add_step(self._run_general, alone, Runner(alone, backend))
                continue
            self._finish(y, call.bias, call.relu)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for x, array in zip(self.program.inputs, inputs, strict=True):
            self._store(x, array)
        for step in self.steps:
            step()
        outputs = [self._find(y).copy().reshape(y.shape) for y in self.program.outputs]
        self.shared.clear()
        return outputs

    def _find(self, x: Variable) -> Array:
        return self.images[x] if x.per_image else self.shared[x]

    def _store(self, x: Variable, array: Array) -> None:
        if x.per_image:
            self.images[x][...] = array
        else:
            self.shared[x] = array

    def _run_general(self, program: Program, run: Runner) -> None:
        for y, array in zip(program.outputs, run(*map(self._find, program.inputs)), strict=True):
            self._store(y, array)

    def _arithmetic(self, function: np.ufunc, a: Variable, b: Variable, y: Array) -> None:
        function(self._find(a), self._find(b), out=y)

    def _full(self, shape: Sequence[int], value: float = 0) -> Array:
        array = np.full(shape, value, self.dtype)
        self.nbytes += array.nbytes
        return array

    def _add_step(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self.steps.append(partial(function, *arguments, **options))

    def _copy(self, target: Array, source: Array) -> None:
        self._add_step(np.copyto, *layout.as_runs(target, source))

    def _padded(self, x: Array, window: Window, value: float) -> Array:
        """`(1, C, *I)` as `(C, *I)` within its margins, which are filled only once."""
        if not window.is_padded:
            return x[0]
        sides = list(zip(window.input_size, window.margins, strict=True))
        padded = self._full([x.shape[1], *(n + sum(pair) for n, pair in sides)], value)
        self._copy(padded[:, *[slice(before, before + n) for n, (before, _) in sides]], x[0])
        return padded

    def _columns(self, channels: int, window: Window) -> Array:
        """Room for `(C, *kernel, *O)`."""
        shape = channels, *window.kernel_size, *window.output_size
        return self.scratch[: math.prod(shape)].reshape(shape)

    def _per_channel(self, function: np.ufunc, y: Array, x: Array, values: Variable) -> None:
        out, rows = y.reshape(y.shape[1], -1), x.reshape(x.shape[1], -1)
        self._add_step(lambda: function(rows, self.shared[values].reshape(-1, 1), out=out))

    def _finish(self, y: Array, bias: Variable | None, relu: bool = False) -> None:
        if bias is not None:
            self._per_channel(np.add, y, y, bias)
        if relu:  # NumPy's maximum is vectorised for two arrays, not for a number
            self._add_step(np.maximum, y, self.zeros[: y.size].reshape(y.shape), out=y)

    # The kernels, each with its result in front of its usual arguments

    def conv(
        self, y: Array, x: Array, weight: Variable, bias: Any, window: Window, groups: int
    ) -> None:
        axes = tuple(range(1, window.rank + 1))
        spans = tuple(map(span, window.kernel_size, window.dilation))
        image = self._padded(x, window, 0)
        view: Array = sliding_window_view(image, spans, axes)  # (C, *O, *kernel)
        view = view[:, *[slice(0, a.windows * a.stride, a.stride) for a in window.axes]]
        view = view[..., *[slice(None, None, a.dilation) for a in window.axes]]
        columns = np.moveaxis(view, range(-window.rank, 0), axes)
        if not columns.flags.c_contiguous:  # a 1 x 1 kernel at stride 1 needs no copy
            columns, view = self._columns(x.shape[1], window), columns
            self._copy(columns, view)
        out = y.reshape(groups, y.shape[1] // groups, -1)  # (G, F, L)
        columns = columns.reshape(groups, -1, out.shape[2])  # (G, C*K, L)
        shape = *out.shape[:2], -1
        self._add_step(lambda: np.matmul(self.shared[weight].reshape(shape), columns, out=out))
        self._finish(y, bias)

    def conv_input_grad(
        self, x: Array, grad: Array, weight: Variable, window: Window, groups: int
    ) -> None:
        grads = grad.reshape(groups, grad.shape[1] // groups, -1)  # (G, F, L)
        columns = self._columns(x.shape[1], window).reshape(-1, window.cells, *window.output_size)
        out, shape = columns.reshape(groups, -1, grads.shape[2]), (*grads.shape[:2], -1)
        self._add_step(lambda: np.matmul(self.shared[weight].reshape(shape).mT, grads, out=out))
        self._add_step(x.fill, 0)
        for offset, (windows, positions) in enumerate(window.overlaps):
            covered = x[0, :, *positions]
            self._add_step(np.add, covered, columns[:, offset, *windows], out=covered)

    def linear(self, y: Array, x: Array, weight: Variable, bias: Variable | None) -> None:
        self._add_step(lambda: np.matmul(self.shared[weight], x[0], out=y[0]))
        self._finish(y, bias)

    def max_pool(self, y: Array, x: Array, window: Window) -> None:
        self._pool(np.maximum, y, self._padded(x, window, -math.inf), window)

    def sum_pool(self, y: Array, x: Array, window: Window) -> None:
        self._pool(np.add, y, self._padded(x, window, 0), window)

    def _pool(self, combine: np.ufunc, y: Array, x: Array, window: Window) -> None:
        """Along one axis after the other, which takes kH + kW passes in place of kH * kW."""
        for number, axis in enumerate(window.axes, start=1):
            positions = axis.windows * axis.stride
            so_far, *others = [
                x[*[slice(None)] * number, start : start + positions : axis.stride]
                for start in range(0, axis.kernel * axis.dilation, axis.dilation)
            ]
            x = y[0] if number == window.rank else self._full(so_far.shape)
            if not others:
                self._copy(x, so_far)
            for other in others:
                self._add_step(combine, so_far, other, out=x)
                so_far = x

    def batch_norm(self, y: Array, x: Array, mean: Variable, scale: Variable, bias: Any) -> None:
        self._per_channel(np.subtract, y, x, mean)
        self._per_channel(np.multiply, y, y, scale)
        self._finish(y, bias)

    def reshape(self, y: Array, x: Array, shape: Sequence[int]) -> None:
        self._copy(y, x.reshape(shape))

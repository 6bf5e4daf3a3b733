"""The `numba` backend: compiled float32 kernels. All else is the `numpy` backend's.

A program, be it a whole network or one op, is lowered to instructions (`lowering/`), which
`linker.py` turns into code for `machine.py`, which calls the loops in `kernels/`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, cast

import numpy as np

from minidl._support.containers import Cache
from minidl._support.extras import require
from minidl.backend.cpu.schedule import count_chunks
from minidl.backend.cpu.threads import MAX_PARTS, get_num_threads
from minidl.backend.numba.views import channels_last
from minidl.backend.numpy import NumpyBackend
from minidl.backend.numpy.layout import memory_order
from minidl.backend.program import Call, Linked, Program, Variable, program_of
from minidl.backend.vocabulary import form_of
from minidl.core import Array, Shape, other_axes

OLDEST_NUMBA = (0, 62)  # `lanes.py` writes LLVM code in the dialect that began there
LARGEST_TABLE = 1 << 24  # a pool or a depthwise convolution has an entry for each window's offset
THIN = 256  # a product with a side this short is a layer's. BLAS is better at the others
CHEAP = "batch_norm", "relu", "activation", "add", "subtract", "multiply", "reshape"
CACHED = 1 << 17  # elements. A smaller array may stay in cache until the backward pass
DENSEST = 0.3  # beyond this fraction of values that are not zero, the dense product is faster


def _native(kernel: str, count: int, suits: Callable[..., Any] = lambda *_: True) -> Any:
    """The method `kernel`, whose first `count` arguments are arrays, as a program of one call.

    Arguments that it does not compile, or that `suits` turns down, go to the `numpy` backend.
    """

    @functools.wraps(getattr(NumpyBackend, kernel))
    def method(self: "NumbaBackend", *arguments: Any, **named: Any) -> Any:
        if not named and suits(*arguments):
            results = self._run(kernel, arguments[:count], arguments[count:])
            if results is not None:
                return results
        return getattr(NumpyBackend, kernel)(self, *arguments, **named)

    return method


def _is_large(x: Array, *_: Any) -> bool:
    """Whether `x` repays the microseconds of a call, and has each of its images in one piece."""
    return x.size >= 4096 and all(x.shape[i] == 1 for i in takewhile(bool, memory_order(x)))


def _is_image(x: Array) -> bool:
    """Whether it is large, and lies in our order."""
    return bool(x.ndim > 2 and x.size >= 4096 and x.transpose(channels_last(x)).flags.c_contiguous)


def _is_layer(x: Array, weight: Array, *bias: Array) -> bool:
    """Whether a product has a layer's sizes, and a weight that need not be copied first."""
    are_matrices = x.ndim == weight.ndim == 2 and weight.flags.c_contiguous
    return bool(are_matrices and min(*x.shape, *weight.shape) <= THIN)


def _is_flattening(x: Array, shape: Shape) -> bool:
    return _is_image(x) and shape == (len(x), x[0].size) and not x.flags.c_contiguous


class NumbaBackend(NumpyBackend):
    """Runs each op's kernel as a program of one call, with the same code as a compiled model."""

    name = "numba"
    least_light_work = 1 << 14

    def __init__(self) -> None:
        numba = require("numba", "fast", "The numba backend")
        if (version := numba.version_info.short) < OLDEST_NUMBA:
            raise RuntimeError(
                f"The numba backend needs Numba {OLDEST_NUMBA[0]}.{OLDEST_NUMBA[1]} or later, not "
                f'{version[0]}.{version[1]}. In the minidl folder, run: pip install ".[fast]"'
            )
        self._is_disabled = bool(numba.config.DISABLE_JIT)
        self._programs: Cache[Linked] = Cache(most=512, most_bytes=64 << 20)

    def _compiles(self, dtype: Any) -> bool:
        if self._is_disabled:
            jit = importlib.import_module(f"{__name__}.jit")
            jit.say_once("NUMBA_DISABLE_JIT is set, so the slower kernels of numpy run")
        return np.dtype(dtype) == np.float32 and not self._is_disabled

    def accepts(self, call: Call) -> bool:
        is_dense = call.kernel.startswith("conv") and call.settings[1] == 1  # of one group
        return is_dense or not call.window or call.window.channel_cells <= LARGEST_TABLE

    def recomputes(self, call: Call) -> bool:
        y = call.outputs[0]
        return call.kernel in CHEAP and y.size >= CACHED and self._compiles(y.dtype)

    def count_chunks(self, calls: Sequence[Call], dtype: Any) -> int:
        if not self._compiles(dtype):
            return super().count_chunks(calls, dtype)
        return min(count_chunks(calls, _overhead), MAX_PARTS)

    def link(self, program: Program, dtype: Any) -> Linked:
        if not self._compiles(dtype):
            return super().link(program, dtype)
        return cast(Linked, importlib.import_module(f"{__name__}.linker").LinkedProgram(program))

    def _run(self, kernel: str, arrays: Sequence[Array], settings: Any) -> Any:
        """One call's results, or None if we do not compile it."""
        given = [x for x in arrays if x is not None]
        if not all(x.dtype.char == "f" and x.size for x in given):
            return None
        # With no plan to say so, a gradient is searched for the zeros that max pooling leaves.
        hint = [_is_sparse(arrays[kernel == "conv_weight_grad"])] if "conv_" in kernel else []
        key = kernel, get_num_threads(), *[x.shape for x in given], *settings, *hint
        if (linked := self._programs.get(key)) is None:
            if not ((form := form_of(kernel, arrays, settings)) and self._compiles(np.float32)):
                return None
            roles = zip(arrays, form.operands, strict=True)
            operands = [None if x is None else Variable(x.shape, role == "i") for x, role in roles]
            outputs = [Variable(shape, form.results == "i") for shape in form.shapes]
            call = Call(kernel, operands, outputs, [*settings, *hint])
            if not self.accepts(call):
                return None
            batch = next((x.shape[0] for x in call.inputs if x.per_image), 1)
            chunks = min(batch, self.count_chunks([call], np.float32))
            program = Program([call], call.inputs, outputs, chunks, batch=batch)
            linked = self._programs.add(key, self.link(program, np.float32))
        results = linked(*given)
        return results[0] if len(results) == 1 else tuple(results)

    conv = _native("conv", 3)
    conv_input_grad = _native("conv_input_grad", 2)
    conv_weight_grad = _native("conv_weight_grad", 2)
    linear = _native("linear", 3, _is_layer)
    matmul = _native("matmul", 2, _is_layer)
    max_pool = _native("max_pool", 1)  # the argmax indices are floats, to fit the same lanes
    max_pool_grad = _native("max_pool_grad", 2)
    sum_pool = _native("sum_pool", 1)
    spread = _native("spread", 1)
    channel_moments = _native("channel_moments", 1)
    batch_norm = _native("batch_norm", 4)
    batch_norm_sums = _native("batch_norm_sums", 4)
    batch_norm_input_grad = _native("batch_norm_input_grad", 7)
    group_norm = _native("group_norm", 3)
    group_norm_grad = _native("group_norm_grad", 3)
    sum = _native("sum", 1, lambda x, axes: _is_image(x) and axes == other_axes(x))
    reshape = _native("reshape", 1, _is_flattening)
    relu = _native("relu", 1, _is_large)
    relu_grad = _native("relu_grad", 2, lambda grad, y: _is_large(y))
    activation = _native("activation", 1, _is_large)
    activation_grad = _native("activation_grad", 2, lambda grad, x, formula: _is_large(x))
    softmax = _native("softmax", 1, _is_large)

    def optimizer_steps(self, kernel: str, states: list[list[Array]], *settings: Any) -> None:
        arrays = [array for state in states for array in state]
        is_ours = all(x.dtype.char == "f" and x.flags.carray and x.size for x in arrays)
        if self._is_disabled or not is_ours:
            super().optimizer_steps(kernel, states, *settings)
            return
        if kernel == "adam_step":  # in float32, `1 - beta` would lose most of its digits
            settings = *[1 - beta for beta in settings[0]], *settings[1:]
        numbers = np.array(settings, np.float32)
        key = kernel, get_num_threads(), *[state[0].shape for state in states]
        if (linked := self._programs.get(key)) is None:
            given = Variable(numbers.shape)
            calls = [Call(kernel, [given, *(Variable(x.shape) for x in s)], []) for s in states]
            linked = self._programs.add(key, self.link(program_of(calls, ()), np.float32))
        linked(numbers, *arrays)


def _overhead(call: Call) -> int:
    """The processor cycles that a chunk adds: a hand-over, and a sum of its own for each weight."""
    totals = sum(y.size for y in call.outputs if not y.per_image and call.kernel.startswith("conv"))
    return 10_000 + 2 * totals


def _is_sparse(grad: Array) -> bool:
    """Whether most of a gradient is zero, judged by one image."""
    return bool(np.count_nonzero(grad[0] != 0) <= DENSEST * grad[0].size)

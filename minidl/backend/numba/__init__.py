"""The `numba` backend: compiled float32 kernels. All else is the `numpy` backend's.

A program, be it a whole network or one op, is lowered to instructions (`lowering/`), which
`linker.py` turns into code for `machine.py`, which calls the loops in `kernels/`.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl._support.containers import Cache
from minidl._support.extras import require
from minidl.backend.cpu.schedule import count_chunks
from minidl.backend.cpu.threads import MAX_PARTS, get_num_threads
from minidl.backend.numba import tables
from minidl.backend.numpy import NumpyBackend
from minidl.backend.numpy.elementwise import MOST_CLASSES
from minidl.backend.numpy.layout import dense, flat_map
from minidl.backend.program import Call, Linked, Program, Variable
from minidl.core.formulas import Formula
from minidl.core.kernels import Array, other_axes
from minidl.core.shapes import Shape
from minidl.core.window import Window

OLDEST_NUMBA = (0, 62)  # `lanes.py` writes LLVM code in the dialect that began there
LARGEST_TABLE = 1 << 24  # a pool or a depthwise convolution has an entry for each window's offset
THIN = 256  # a product with a side this short is a layer's. BLAS is better at the others
LONGEST_SOFTMAX = 2048  # a longer sum in float32 lanes would drift
DENSEST = 0.3  # beyond this fraction of values that are not zero, the dense product is faster


class NumbaBackend(NumpyBackend):
    """Runs each op's kernel as a program of one call, with the same code as a compiled model."""

    name = "numba"

    def __init__(self) -> None:
        numba = require("numba", "fast", "The numba backend")
        if (version := numba.version_info.short) < OLDEST_NUMBA:
            raise RuntimeError(
                f"The numba backend needs Numba {OLDEST_NUMBA[0]}.{OLDEST_NUMBA[1]} or later, not "
                f'{version[0]}.{version[1]}. In the minidl folder, run: pip install ".[fast]"'
            )
        self._is_disabled = bool(numba.config.DISABLE_JIT)
        self._programs: Cache[Linked] = Cache(most=512, most_bytes=64 << 20)

    def _compiles(self, dtype: Any, calls: Sequence[Call]) -> bool:
        if self._is_disabled:
            jit = importlib.import_module(f"{__name__}.jit")
            jit.say_once("NUMBA_DISABLE_JIT is set, so the slower kernels of numpy run")
        tabled = [
            c.settings["window"]
            for c in calls
            if "window" in c.settings and c.settings.get("groups") != 1
        ]
        fits = all(window.channel_cells <= LARGEST_TABLE for window in tabled)
        return dtype == np.float32 and fits and not self._is_disabled

    def count_chunks(self, calls: Sequence[Call], dtype: Any) -> int:
        if not self._compiles(dtype, calls):
            return super().count_chunks(calls, dtype)
        return min(count_chunks(calls, _overhead), MAX_PARTS)

    def link(self, program: Program, dtype: Any) -> Linked:
        if not self._compiles(dtype, program.calls):
            return super().link(program, dtype)
        linked: Linked = importlib.import_module(f"{__name__}.linker").LinkedProgram(program)
        return linked

    def _run(
        self,
        kernel: str,
        images: list[Array],
        others: list[Array],
        shapes: Sequence[Shape],
        per_image: bool,
        **settings: Any,
    ) -> Any:
        """One call's results, which have `shapes`, or None if we do not compile it."""
        arrays = images + others
        if not all(x.dtype.char == "f" and x.size for x in arrays):
            return None
        key = kernel, get_num_threads(), *[x.shape for x in arrays], *shapes, *settings.values()
        if (linked := self._programs.get(key)) is None:
            inputs = [Variable(x.shape, i < len(images)) for i, x in enumerate(arrays)]
            outputs = [Variable(shape, per_image) for shape in shapes]
            calls = [Call(kernel, inputs, outputs, settings)]
            if not self._compiles(np.float32, calls):
                return None
            program = Program(calls, inputs, outputs, self.count_chunks(calls, np.float32))
            linked = self._programs.add(key, self.link(program, np.float32))
        results = linked(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _in_our_order(self, x: Array) -> Array:
        return tables.channels_first(dense(tables.channels_last(x)))

    def _slide(
        self, kernel: str, images: list[Array], size: Shape, window: Window, results: int = 1
    ) -> Any:
        shapes = [(*images[0].shape[:2], *size)] * results
        return self._run(kernel, images, [], shapes, True, window=window)

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        weights = [weight] if bias is None else [weight, bias]
        shape = len(x), len(weight), *window.output_size
        y = self._run("conv", [x], weights, [shape], True, window=window, groups=groups)
        return super().conv(x, weight, bias, window, groups) if y is None else y

    def conv_input_grad(self, grad: Array, weight: Array, window: Window, groups: int) -> Array:
        shape = len(grad), weight.shape[1] * groups, *window.input_size
        settings: dict[str, Any] = {
            "window": window,
            "groups": groups,
            "is_sparse": _is_sparse(grad),
        }
        x = self._run("conv_input_grad", [grad], [weight], [shape], True, **settings)
        return super().conv_input_grad(grad, weight, window, groups) if x is None else x

    def conv_weight_grad(self, x: Array, grad: Array, window: Window, groups: int) -> Array:
        shape = grad.shape[1], x.shape[1] // groups, *window.kernel_size
        settings: dict[str, Any] = {
            "window": window,
            "groups": groups,
            "is_sparse": _is_sparse(grad),
        }
        weight = self._run("conv_weight_grad", [x, grad], [], [shape], False, **settings)
        return super().conv_weight_grad(x, grad, window, groups) if weight is None else weight

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        """The argmax indices are floats, so that they fit the same lanes."""
        results = self._slide("max_pool", [x], window.output_size, window, 2)
        return results or super().max_pool(x, window)

    def max_pool_grad(self, grad: Array, winners: Array, window: Window) -> Array:
        x = self._slide("max_pool_grad", [grad, winners], window.input_size, window)
        return super().max_pool_grad(grad, winners, window) if x is None else x

    def sum_pool(self, x: Array, window: Window) -> Array:
        y = self._slide("sum_pool", [x], window.output_size, window)
        return super().sum_pool(x, window) if y is None else y

    def spread(self, y: Array, window: Window) -> Array:
        x = self._slide("spread", [y], window.input_size, window)
        return super().spread(y, window) if x is None else x

    def channel_moments(self, x: Array) -> tuple[Array, Array]:
        moments = self._run("channel_moments", [x], [], [x.shape[1:2]] * 2, False)
        return moments or super().channel_moments(x)

    def batch_norm(self, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        y = self._run("batch_norm", [x], [mean, scale, bias], [x.shape], True)
        return super().batch_norm(x, mean, scale, bias) if y is None else y

    def batch_norm_grad(
        self, grad: Array, x: Array, mean: Array, inverse_std: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        images, scale = list(map(self._in_our_order, (grad, x))), weight * inverse_std
        sums = self._run("batch_norm_sums", images, [mean, inverse_std], [mean.shape] * 2, False)
        if sums is None or scale.dtype != x.dtype:
            return super().batch_norm_grad(grad, x, mean, inverse_std, weight)
        others = [mean, inverse_std, scale, *sums]
        return self._run("batch_norm_grad", images, others, [x.shape], True), *sums

    def sum(self, x: Array, axes: Shape) -> Array:
        is_ours = _is_image(x) and axes == other_axes(x)
        total = self._run("channel_sums", [x], [], [x.shape[1:2]], False) if is_ours else None
        return super().sum(x, axes) if total is None else total

    def relu(self, x: Array) -> Array:
        return self._elementwise("relu", x) if self._are_large(x) else super().relu(x)

    def relu_grad(self, grad: Array, y: Array) -> Array:
        if not self._are_large(grad, y):
            return super().relu_grad(grad, y)
        return self._elementwise("relu_grad", grad, y)

    def activation(self, x: Array, formula: Formula) -> Array:
        if not self._are_large(x):
            return super().activation(x, formula)
        return self._elementwise("activation", x, formula=formula)

    def activation_grad(self, grad: Array, x: Array, formula: Formula) -> Array:
        if not self._are_large(grad, x):
            return super().activation_grad(grad, x, formula)
        return self._elementwise("activation_grad", grad, x, formula=formula)

    def _are_large(self, *arrays: Array) -> bool:
        """Whether they are float32 of one shape, and repay the microseconds of a call."""
        shape = arrays[0].shape
        are_alike = all(x.shape == shape and x.dtype.char == "f" for x in arrays)
        return are_alike and arrays[0].size >= 4096 and self._compiles(np.float32, [])

    def _elementwise(self, kernel: str, *arrays: Array, **settings: Any) -> Array:
        """Images in our order go as they are. Anything else is flattened in its own order."""
        if _is_image(arrays[-1]):
            return self._run(kernel, list(arrays), [], [arrays[0].shape], True, **settings)

        def run(*flat: Array) -> Array:
            return self._run(kernel, [], list(flat), [flat[0].shape], False, **settings)

        return flat_map(run, *arrays)

    def softmax(self, x: Array, axis: int) -> Array:
        length = x.shape[axis]
        if not (self._are_large(x) and axis % x.ndim == x.ndim - 1 and length <= LONGEST_SOFTMAX):
            return super().softmax(x, axis)
        rows = x.reshape(-1, length)
        return self._run("softmax", [rows], [], [rows.shape], True).reshape(x.shape)

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        losses = self._cross_entropy(logits.shape[:1], logits, targets)
        return super().cross_entropy(logits, targets) if losses is None else losses

    def cross_entropy_grad(self, grad: Array, logits: Array, targets: Array) -> Array:
        out = self._cross_entropy(logits.shape[::-1], logits, targets, grad)
        return super().cross_entropy_grad(grad, logits, targets) if out is None else out.T

    def _cross_entropy(self, shape: Shape, logits: Array, targets: Array, *grad: Array) -> Any:
        fits = targets.shape == logits.shape and all(x.shape == logits.shape[:1] for x in grad)
        if not fits or logits.shape[1] > MOST_CLASSES:
            return None
        return self._run("cross_entropy", [], [logits.T, targets.T, *grad], [shape], False)

    def group_norm(self, x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
        y = self._groups("group_norm", [x], [weight, bias], [], groups=groups, eps=eps)
        return super().group_norm(x, weight, bias, groups, eps) if y is None else y.reshape(x.shape)

    def group_norm_grad(
        self, grad: Array, x: Array, weight: Array, groups: int, eps: float
    ) -> tuple[Array, ...]:
        sums = [x.shape[:2]] * 2
        grads = self._groups("group_norm_grad", [grad, x], [weight], sums, groups=groups, eps=eps)
        if grads is None:
            return super().group_norm_grad(grad, x, weight, groups, eps)
        return grads[0].reshape(x.shape), *grads[1:]

    def _groups(
        self,
        kernel: str,
        images: list[Array],
        others: list[Array],
        more: list[Shape],
        **settings: Any,
    ) -> Any:
        """Row-major images stay as they are, since turning them would take longer than the work."""
        x = images[-1]
        is_planar = bool(x.flags.c_contiguous and x.size and x[0, 0].size >= 16)
        images = [each.reshape(len(x), -1) for each in images] if is_planar else images
        shapes = [images[0].shape, *more]
        return self._run(kernel, images, others, shapes, True, is_planar=is_planar, **settings)

    def reshape(self, x: Array, shape: Shape) -> Array:
        is_ours = _is_image(x) and shape == (len(x), x[0].size) and not x.flags.c_contiguous
        y = self._run("reshape", [x], [], [shape], True, shape=shape) if is_ours else None
        return super().reshape(x, shape) if y is None else y

    def matmul(self, a: Array, b: Array) -> Array:
        """A dense layer's three products, known by which operand is a transposed view."""
        y = None
        if a.ndim == b.ndim == 2 and a.shape[1] == len(b) and min(*a.shape, b.shape[1]) <= THIN:
            shapes = [(len(a), b.shape[1])]
            is_tall = len(a) >= 4 * len(b)  # so that a transposed copy of `b` soon pays
            if a.flags.c_contiguous and (b.flags.c_contiguous or is_tall):
                y = self._run("linear_input_grad", [a], [b], shapes, True)
            elif a.flags.c_contiguous and b.flags.f_contiguous:
                y = self._run("linear", [a], [b.T], shapes, True)
            elif a.flags.f_contiguous and b.flags.c_contiguous:
                y = self._run("linear_weight_grad", [b, a.T], [], shapes, False)
        return super().matmul(a, b) if y is None else y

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
            given = Variable(numbers.shape, False)
            variables = [[Variable(state[0].shape, False) for _ in state] for state in states]
            calls = [Call(kernel, [given, *state], []) for state in variables]
            inputs = [given, *[x for state in variables for x in state]]
            linked = self._programs.add(key, self.link(Program(calls, inputs, [], 1), np.float32))
        linked([numbers, *arrays])


def _overhead(call: Call) -> int:
    """The processor cycles that a chunk adds: a hand-over, and a sum of its own for each weight."""
    totals = sum(y.size for y in call.outputs if not y.per_image and call.kernel.startswith("conv"))
    return 10_000 + 2 * totals


def _is_image(x: Array) -> bool:
    """Whether `x` lies in our order, and repays the microseconds of a call to a kernel."""
    return x.size >= 4096 and tables.is_channels_last(x)


def _is_sparse(grad: Array) -> bool:
    """Whether most of a gradient is zero, judged by one image."""
    return bool(grad.size and np.count_nonzero(grad[0] != 0) <= DENSEST * grad[0].size)

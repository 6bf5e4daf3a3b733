"""The default backend: the textbook's kernels, rearranged for NumPy's speed.

The methods here only translate between the ops' `(N, C, *size)` and batch-last memory. Empty
arrays and other dtypes than float32 and float64 go to the textbook.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from minidl.backend.base import TunedBackend
from minidl.backend.cpu.memory import empty
from minidl.backend.cpu.schedule import count_chunks
from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numpy import blas, channels, chunks, convolution, elementwise, layout, pooling
from minidl.backend.numpy.blocks import in_blocks
from minidl.backend.numpy.channels import group_norm, group_norm_grad
from minidl.backend.numpy.layout import batch_first, batch_last, with_rows
from minidl.backend.numpy.one_image import OneImageKernels
from minidl.backend.program import Call, Linked, Program, Runner
from minidl.core import Array, Shape, Taps, Window, other_axes
from minidl.core.formulas import Formula

MANY_SAMPLES = 4096
STEP_BYTES = 1 << 19  # Adam passes over each block a dozen times, so it should stay close
SMALL_PRODUCT = 1 << 16  # multiply-adds. BLAS does not start threads for so few
LONGEST_PAIRWISE = 2**16
MOST_COLUMNS = 1 << 22  # elements of one layer's im2col, for the kernels of one image
LEAST_SHARED = 1 << 25  # multiply-adds. For fewer, BLAS's threads wait more than they work


def _turned(name: str, kernel: Callable[..., Any], images: int, floats: int) -> Any:
    """The method `name`, by a `kernel` that takes its first arguments, the `images`, batch-last."""
    textbook = getattr(TunedBackend, name)

    @functools.wraps(textbook)
    def method(self: TunedBackend, *arguments: Any, **named: Any) -> Any:
        if named or not _are_images(*arguments[:floats]):
            return textbook(self, *arguments, **named)
        others = [with_rows(x) if isinstance(x, Window) else x for x in arguments[images:]]
        y = kernel(*map(batch_last, arguments[:images]), *others)
        return y if isinstance(y, tuple) else batch_first(y, arguments[0].ndim)

    return method


class NumpyBackend(TunedBackend):
    """Batch-last memory, cache-sized blocks, reused buffers, and BLAS's threads."""

    name = "numpy"

    def count_chunks(self, calls: Sequence[Call], dtype: Any) -> int:
        can_limit_blas = bool(blas.libraries())  # or each of our threads would start as many again
        return count_chunks(calls, lambda call: chunks.OVERHEAD) if can_limit_blas else 1

    def link(self, program: Program, dtype: Any) -> Linked:
        if program.batch == len(program.outputs) == 1 and program.is_inference:
            windowed = [call for call in program.calls if call.window]
            most = max([0, *(x.inputs[0].shape[1] * x.settings[0].channel_cells for x in windowed)])
            if most <= MOST_COLUMNS:
                is_shared = max(call.multiply_adds for call in program.calls) >= LEAST_SHARED
                run = Runner(program, _OneImage(most * np.dtype(dtype).itemsize))
                return cast(Linked, blas.limited(get_num_threads() if is_shared else 1)(run))
        return (chunks.Chunked if program.chunks > 1 else Runner)(program, NumpyBackend())

    def with_relu(self, kernel: str, *arguments: Any) -> Any:
        results = getattr(self, kernel)(*arguments)
        y = results[0] if isinstance(results, tuple) else results
        flat = y.ravel("K")  # a view, as every result of ours is dense in some order
        elementwise.relu(flat, flat)
        return results

    def copy(self, x: Array) -> Array:
        return layout.copy(x)

    def reshape(self, x: Array, shape: Shape) -> Array:
        is_flattening = len(shape) == 2 and x.ndim > 3 and x.size and shape[0] in (len(x), -1)
        if is_flattening and len(x) > 1 and layout.is_batch_last(x):  # the batch stays last
            return layout.copy(batch_last(x).swapaxes(0, 1)).reshape(-1, len(x)).T.reshape(shape)
        return x.reshape(shape)

    def dropout_mask(self, shape: Shape, keep: float, dtype: DTypeLike, seed: int) -> Array:
        mask = super().dropout_mask(shape, keep, dtype, seed)
        return batch_first(batch_last(mask), mask.ndim) if _are_images(mask) else mask  # like them

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        if not _is_supported(x, weight, bias):
            return super().conv(x, weight, bias, window, groups)
        y = convolution.conv(batch_last(x), weight, bias, with_rows(window), groups)
        return batch_first(y, x.ndim)

    def conv_input_grad(self, grad: Array, weight: Array, window: Window, groups: int) -> Array:
        if not _is_supported(grad, weight):
            return super().conv_input_grad(grad, weight, window, groups)
        x = convolution.conv_input_grad(batch_last(grad), weight, with_rows(window), groups)
        return batch_first(x, grad.ndim)

    def conv_weight_grad(self, x: Array, grad: Array, window: Window, groups: int) -> Array:
        if not _is_supported(x, grad):
            return super().conv_weight_grad(x, grad, window, groups)
        images = batch_last(x), batch_last(grad)
        weight = convolution.conv_weight_grad(*images, with_rows(window), groups)
        return weight.reshape(*weight.shape[:2], *window.kernel_size)

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        found = pooling.max_pool(batch_last(x), with_rows(window)) if _is_supported(x) else None
        if found is None:
            return super().max_pool(x, window)
        return batch_first(found[0], x.ndim), batch_first(found[1], x.ndim)

    max_pool_grad = _turned("max_pool_grad", pooling.max_pool_grad, images=2, floats=1)
    sum_pool = _turned("sum_pool", pooling.sum_pool, images=1, floats=1)
    spread = _turned("spread", pooling.spread, images=1, floats=1)
    channel_moments = _turned("channel_moments", channels.moments, images=1, floats=1)
    batch_norm = _turned("batch_norm", channels.batch_norm, images=1, floats=4)
    batch_norm_sums = _turned("batch_norm_sums", channels.batch_norm_sums, images=2, floats=4)
    batch_norm_input_grad = _turned("batch_norm_input_grad", channels.x_grad, images=2, floats=7)

    def sum(self, x: Array, axes: Shape) -> Array:
        if _is_large(x) and axes == other_axes(x) and layout.is_batch_last(x):
            return channels.sums(batch_last(x))
        is_trailing = axes == tuple(range(x.ndim - len(axes), x.ndim))
        terms = math.prod(x.shape[i] for i in axes)
        is_short = _is_large(x) and terms <= elementwise.MOST_CLASSES  # so it cannot drift
        # Along memory NumPy sums pairwise, though older versions only within one buffer.
        is_pairwise = is_trailing and x.flags.c_contiguous and terms <= LONGEST_PAIRWISE
        if is_short or (is_pairwise and _is_supported(x)):
            return x.sum(axis=axes)
        return super().sum(x, axes)

    def relu(self, x: Array) -> Array:
        return _elementwise(elementwise.relu, x) if _is_large(x) else super().relu(x)

    def relu_grad(self, grad: Array, y: Array) -> Array:
        if not _is_large(y, grad):
            return super().relu_grad(grad, y)
        return _elementwise(elementwise.relu_grad, grad, y)

    def activation(self, x: Array, formula: Formula) -> Array:
        if not _is_large(x):
            return super().activation(x, formula)
        return _elementwise(functools.partial(elementwise.activation, formula), x)

    def activation_grad(self, grad: Array, x: Array, formula: Formula) -> Array:
        if not _is_large(x, grad):
            return super().activation_grad(grad, x, formula)
        return _elementwise(functools.partial(elementwise.activation_grad, formula), grad, x)

    def erf(self, x: Array) -> Array:
        return elementwise.erf(x)

    def group_norm(self, x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
        if not _are_images(x, weight, bias):
            return super().group_norm(x, weight, bias, groups, eps)
        if x.flags.c_contiguous and len(x) > 1:  # such a batch is one image with all the channels
            repeated = np.tile(weight, len(x)), np.tile(bias, len(x)), groups * len(x)
            return self.group_norm(_as_one(x), *repeated, eps).reshape(x.shape)
        return batch_first(group_norm(batch_last(x), weight, bias, groups, eps), x.ndim)

    def group_norm_grad(
        self, grad: Array, x: Array, weight: Array, groups: int, eps: float
    ) -> tuple[Array, ...]:
        if not _are_images(x, grad, weight):
            return super().group_norm_grad(grad, x, weight, groups, eps)
        if x.flags.c_contiguous and len(x) > 1:
            repeated = np.tile(weight, len(x)), groups * len(x)
            x_grad, *sums = self.group_norm_grad(_as_one(grad), _as_one(x), *repeated, eps)
            return x_grad.reshape(x.shape), *[y.reshape(x.shape[:2]) for y in sums]
        x_grad, *others = group_norm_grad(batch_last(grad), batch_last(x), weight, groups, eps)
        return batch_first(x_grad, x.ndim), *others

    def resample(self, x: Array, axis: int, taps: Taps) -> Array:
        is_banded = _is_large(x) and 1 < taps.weights.shape[1] <= pooling.MOST_TAPS
        if not (is_banded and np.isfinite(x).all()):
            return super().resample(x, axis, taps)
        with blas.limited(1):  # the products are too thin to share
            return pooling.resample(x, axis, taps)

    def scatter_add(self, values: Array, key: tuple[Any, ...], shape: Shape) -> Array:
        is_plain = all(isinstance(x, np.ndarray) and x.dtype.kind in "iu" for x in key)
        if not (is_plain and key and _is_large(values)):
            return super().scatter_add(values, key, shape)
        flat = np.zeros((), np.intp)  # one index into the flattened result
        for index, length in zip(key, shape, strict=False):
            index = index.astype(np.intp, copy=False)
            flat = flat * length + (index % length if index.min() < 0 else index)
        if (run := math.prod(shape[len(key) :])) > 1:
            flat = flat[..., None] * run + np.arange(run)
        total = np.bincount(flat.ravel(), values.ravel(), math.prod(shape))  # which sums in float64
        return total.reshape(shape).astype(values.dtype)

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        if not (_are_pixel_scores(logits, targets) and np.isfinite(logits).all()):
            return super().cross_entropy(logits, targets)
        return elementwise.cross_entropy(layout.dense(logits.T), layout.dense(targets.T))

    def cross_entropy_grad(self, grad: Array, logits: Array, targets: Array) -> Array:
        if not _are_pixel_scores(logits, targets, grad):
            return super().cross_entropy_grad(grad, logits, targets)
        by_class = layout.dense(logits.T), layout.dense(targets.T)
        return elementwise.cross_entropy_grad(grad, *by_class).T

    def one_hot(self, labels: Array, classes: int, dtype: DTypeLike) -> Array:
        if len(labels) < MANY_SAMPLES:
            return super().one_hot(labels, classes, dtype)
        return (labels == np.arange(classes)[:, None]).astype(dtype).T  # as pixels' scores lie

    def matmul(self, a: Array, b: Array) -> Array:
        if a.size * b.shape[-1] <= SMALL_PRODUCT and b.ndim == 2:
            return super().matmul(a, b)
        with blas.limited(get_num_threads()):
            if a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2] and _is_supported(a, b):
                return np.matmul(a, b, out=empty((*a.shape[:-1], b.shape[-1]), a.dtype))
            return super().matmul(a, b)

    def adam_step(self, param: Any, grad: Any, moments: Any, *settings: Any, **named: Any) -> None:
        step, arrays = super().adam_step, (param, grad, *moments)
        if not (all(x.flags.c_contiguous for x in arrays) and _is_supported(*arrays)):
            step(param, grad, moments, *settings, **named)
            return

        def block(part: slice) -> None:
            param, grad, *moments = (x.ravel()[part] for x in arrays)
            step(param, grad, moments, *settings, **named)

        in_blocks(block, param.size, len(arrays) * param.itemsize, STEP_BYTES)


class _OneImage(OneImageKernels, NumpyBackend):
    """The backend for a program on one image."""


def _is_supported(x: Array, *others: Array | None) -> bool:
    """Whether `x` is not empty, and all the arrays are float32 or all are float64."""
    is_alike = all(other is None or other.dtype == x.dtype for other in others)
    return is_alike and x.dtype.char in "fd" and x.size > 0


def _are_images(x: Array, *others: Array) -> bool:
    return x.ndim > 2 and _is_supported(x, *others)


def _are_pixel_scores(logits: Array, *others: Array) -> bool:
    is_narrow = len(logits) >= MANY_SAMPLES and logits.shape[1] <= elementwise.MOST_CLASSES
    return is_narrow and _is_supported(logits, *others)


def _as_one(x: Array) -> Array:
    return x.reshape(1, len(x) * x.shape[1], -1)


def _is_large(x: Array, *alike: Array) -> bool:
    """Whether `x` repays the few microseconds that it takes to reach a tuned kernel."""
    return x.size >= 4096 and _is_supported(x, *alike) and all(y.shape == x.shape for y in alike)


def _elementwise(kernel: Any, *arrays: Array) -> Array:
    """Run `kernel(*flat arrays, out)` in the last array's memory order, and keep that order."""

    def run(*flat: Array) -> Array:
        out = empty(flat[0].shape, flat[0].dtype)
        kernel(*flat, out)
        return out

    return layout.flat_map(run, *arrays)

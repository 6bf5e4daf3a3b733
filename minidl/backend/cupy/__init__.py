"""The `cupy` backend: CUDA kernels for the hot steps, and convolution as cuBLAS products.

`arrays.py` makes the textbook kernels work on CuPy, and `launch.py` starts those of the .cu files.
A result `(N, C, ...)` is a view of memory in the order `(C, N, ...)`. In that order a whole block
of images is one matrix, so nothing has to be transposed between the layers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.backend.cupy import launch
from minidl.backend.cupy.arrays import checked_key
from minidl.backend.cupy.channels import CupyChannels, fits_kernels
from minidl.backend.program import Call, Linked, Program, Runner
from minidl.core import Array, Shape, Window

COLUMN_BYTES = 512 * 2**20  # the most that one block's columns take, unless one image needs more
LONGEST_SUM = 32  # terms that one thread adds in float32. A longer sum drifts.
MAX_CLASSES = 128  # in a row that one thread handles. Longer rows go to CuPy's reductions.


class CupyBackend(CupyChannels):
    """CuPy arrays on an NVIDIA GPU. The constructor raises RuntimeError if there is none to use."""

    name = "cupy"

    # Compiled programs. A launch costs the host more than most kernels take, so they merge.

    def link(self, program: Program, dtype: Any) -> Linked:
        return Runner(replace(program, calls=_merged(program)), self)

    def with_relu(self, kernel: str, *arguments: Any) -> Any:
        if kernel in ("max_pool", "batch_norm"):
            return getattr(self, kernel)(*arguments, relu=True)
        if kernel in ("conv", "linear") and arguments[2] is not None:  # their bias joins the ReLU
            x, weight, bias, *settings = arguments
            return self._add_bias_and_relu(getattr(self, kernel)(x, weight, None, *settings), bias)
        return self.relu(getattr(self, kernel)(*arguments))

    def _add_bias_and_relu(self, y: Array, bias: Array) -> Array:
        bias, run = launch.dense(bias), math.prod(y.shape[2:])
        if not y.flags.c_contiguous and y.swapaxes(0, 1).flags.c_contiguous:
            run *= len(y)
        else:
            y = launch.dense(y)
        self._launch("elementwise.add_bias_and_relu", y.dtype, y.size, y.shape[1], run, bias, y)
        return y

    # Convolution

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        wide, (batch, channels) = launch.widened(x), x.shape[:2]
        cols = self.xp.empty((channels, window.cells, batch, *window.output_size), wide.dtype)
        padding = wide.dtype.type(np.full((), pad_value, x.dtype))
        arguments = batch, launch.geometry_of(window), wide, launch.strides_of(wide), padding, cols
        self._launch("windows.im2col", wide.dtype, cols.size // window.cells, *arguments)
        return cols.astype(x.dtype, copy=False).transpose(2, 0, 1, *range(3, cols.ndim))

    def col2im(self, cols: Array, window: Window) -> Array:
        return self._slide("col2im", cols, window, window.input_size)

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        filters = weight.reshape(groups, len(weight) // groups, -1)  # (groups, F, C*K)
        parts = []
        for block in _blocks(x, x.shape[1], window):
            cols = self.im2col(x[block], window)
            y = self._product(filters, _matrices(cols, window, groups))  # (groups, F, N*L)
            parts.append(y.reshape(len(weight), len(cols), *window.output_size))
            del cols  # before the next block's are made
        y = self._joined(parts)
        if bias is not None:
            y += bias.reshape(-1, *[1] * (y.ndim - 1))
        return y.swapaxes(0, 1)

    def conv_input_grad(self, grad: Array, weight: Array, window: Window, groups: int) -> Array:
        filters = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
        channels, parts = weight.shape[1] * groups, []
        for block in _blocks(grad, channels, window):
            part = grad[block]
            cols = self._product(filters, _matrices(part, window, groups))  # (groups, C*K, N*L)
            cols = cols.reshape(channels, window.cells, len(part), *window.output_size)
            x = self.col2im(cols.transpose(2, 0, 1, *range(3, cols.ndim)), window)
            parts.append(x.swapaxes(0, 1))
            del cols
        return self._joined(parts).swapaxes(0, 1)

    def conv_weight_grad(self, x: Array, grad: Array, window: Window, groups: int) -> Array:
        def contribution_of(block: slice) -> Array:  # (groups, F, C*K)
            rows = _matrices(self.im2col(x[block], window), window, groups).swapaxes(1, 2)
            return self._product(_matrices(grad[block], window, groups), rows)

        first, *others = _blocks(x, x.shape[1], window)
        total = contribution_of(first)
        for block in others:
            total += contribution_of(block)
        return total.reshape(grad.shape[1], x.shape[1] // groups, *window.kernel_size)

    def _product(self, a: Array, b: Array) -> Array:
        """One product for each group. Only CuPy's 2-D product reads a transpose without a copy."""
        return self.matmul(a[0], b[0])[None] if len(a) == 1 else self.matmul(a, b)

    def _joined(self, blocks: list[Array]) -> Array:
        return blocks[0] if len(blocks) == 1 else self.xp.concatenate(blocks, axis=1)

    # Pooling and upsampling

    def _pooled_conv(self, x: Array, weight: Array, bias: Array, conv: Call, pool: Call) -> Any:
        y = self.conv(x, weight, None, *conv.settings)
        return self.max_pool(y, pool.settings[0], pool.relu, bias)

    def max_pool(self, x: Array, window: Window, relu: bool = False, bias: Array = None) -> Any:
        x, dtype = launch.widened(x), x.dtype
        winners = self.xp.empty((x.shape[1], len(x), *window.output_size), np.int64)
        epilogue = x if bias is None else launch.dense(bias), bias is not None, relu
        y = self._slide("max_pool", x, window, window.output_size, *epilogue, winners)
        return y.astype(dtype, copy=False), winners.swapaxes(0, 1)

    def max_pool_grad(self, grad: Array, winners: Array, window: Window) -> Array:
        winners = winners.astype(np.int64, copy=False)
        more = winners, launch.strides_of(winners)
        return self._slide("max_pool_grad", grad, window, window.input_size, *more)

    def sum_pool(self, x: Array, window: Window) -> Array:
        if window.cells > LONGEST_SUM:
            return super().sum_pool(x, window)
        return self._slide("sum_pool", x, window, window.output_size)

    def spread(self, y: Array, window: Window) -> Array:
        return self._slide("col2im", y, window, window.input_size)

    def _slide(self, kernel: str, x: Array, window: Window, size: Shape, *more: Any) -> Array:
        """Run a kernel of windows.cu on images or columns `x`, giving `(N, C, *size)`."""
        wide = launch.widened(x)
        result = self.xp.empty((x.shape[1], len(x), *size), wide.dtype)
        strides = launch.strides_of(wide, has_elements=x.ndim > window.rank + 2)
        arguments = len(x), launch.geometry_of(window), wide, strides, *more, result
        self._launch(f"windows.{kernel}", wide.dtype, result.size, *arguments)
        return result.astype(x.dtype, copy=False).swapaxes(0, 1)

    # Activation and loss

    def relu(self, x: Array) -> Array:
        return self._map("relu", x) if fits_kernels(x) else super().relu(x)

    def relu_grad(self, grad: Array, y: Array) -> Array:
        if not fits_kernels(y, grad) or grad.shape != y.shape:
            return super().relu_grad(grad, y)
        return self._map("relu_grad", y, grad)

    def erf(self, x: Array) -> Array:
        return self._map("error_function", launch.widened(x)).astype(x.dtype, copy=False)

    def _map(self, kernel: str, *arrays: Array) -> Array:
        """Run a kernel of elementwise.cu. Channels stay outermost if the first array's are."""
        x = arrays[0]
        if x.ndim > 1 and not x.flags.c_contiguous and x.swapaxes(0, 1).flags.c_contiguous:
            return self._map(kernel, *[array.swapaxes(0, 1) for array in arrays]).swapaxes(0, 1)
        result = self.xp.empty(x.shape, x.dtype)
        self._launch(f"elementwise.{kernel}", x.dtype, x.size, *map(launch.dense, arrays), result)
        return result

    def dropout_mask(self, shape: Shape, keep: float, dtype: DTypeLike, seed: int) -> Array:
        mask = self.xp.empty(shape, np.promote_types(dtype, np.float32))
        threshold = np.uint64(round(float(keep) * 2**32))
        arguments = np.uint64(seed), threshold, mask.dtype.type(1 / keep), mask
        self._launch("elementwise.dropout_mask", mask.dtype, mask.size, *arguments)
        return mask.astype(dtype, copy=False)

    def log_softmax(self, x: Array, axis: int) -> Array:
        if axis != x.ndim - 1 or not fits_kernels(x) or x.shape[-1] > MAX_CLASSES:
            return super().log_softmax(x, axis)
        y, classes = self.xp.empty(x.shape, x.dtype), x.shape[-1]
        self._launch("softmax.log_softmax", x.dtype, x.size // classes, classes, launch.dense(x), y)
        return y

    def one_hot(self, labels: Array, classes: int, dtype: DTypeLike) -> Array:
        if np.dtype(dtype).char not in "fd":
            return super().one_hot(labels, classes, dtype)
        y = self.xp.empty((len(labels), classes), dtype)
        labels = labels.astype(np.int64, copy=False)
        self._launch("elementwise.one_hot", y.dtype, y.size, classes, launch.dense(labels), y)
        return y

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        if not fits_kernels(logits, targets) or logits.shape[1] > MAX_CLASSES:
            return super().cross_entropy(logits, targets)
        losses = self.xp.empty((len(logits),), logits.dtype)
        arguments = logits.shape[1], launch.dense(logits), launch.dense(targets), losses
        self._launch("softmax.cross_entropy", logits.dtype, len(logits), *arguments)
        return losses

    def cross_entropy_grad(self, grad: Array, logits: Array, targets: Array) -> Array:
        if not fits_kernels(logits, targets, grad) or logits.shape[1] > MAX_CLASSES:
            return super().cross_entropy_grad(grad, logits, targets)
        result, step = self.xp.empty(logits.shape, logits.dtype), grad.strides[0] // grad.itemsize
        arguments = logits.shape[1], launch.dense(logits), launch.dense(targets), grad, step, result
        self._launch("softmax.cross_entropy_grad", logits.dtype, len(logits), *arguments)
        return result

    # Indexing

    def scatter_add(self, values: Array, key: tuple[Any, ...], shape: Shape) -> Array:
        key = checked_key(key)
        if not any(isinstance(part, self.xp.ndarray) for part in key):
            return super().scatter_add(values, key, shape)
        targets = self.xp.arange(math.prod(shape), dtype=np.int64).reshape(shape)[key]
        wide = launch.dense(self.xp.broadcast_to(launch.widened(values), targets.shape))
        total = self.xp.zeros(shape, wide.dtype)
        if targets.size:
            targets = launch.dense(targets).reshape(-1)
            arguments = wide, targets, targets.argsort(), total  # CuPy's sort is stable
            self._launch("scatter.add_runs", wide.dtype, targets.size, *arguments)
        return total.astype(values.dtype, copy=False)

    # In place

    def update_running(
        self, running: Sequence[Array], moments: Sequence[Array], momentum: float, count: int
    ) -> None:
        mean = running[0]
        if not (fits_kernels(*running, *moments) and all(x.flags.c_contiguous for x in running)):
            super().update_running(running, moments, momentum, count)
            return
        settings = map(mean.dtype.type, (momentum, count / (count - 1)))
        arguments = *running, *map(launch.dense, moments), *settings
        self._launch("elementwise.update_running", mean.dtype, mean.size, *arguments)

    def optimizer_steps(self, kernel: str, states: list[list[Array]], *settings: Any) -> None:
        dtype = states[0][0].dtype
        ours = []
        for param, grad, *buffers in states:
            written = param, *buffers
            is_dense = all(x.flags.c_contiguous and x.shape == grad.shape for x in written)
            if is_dense and param.dtype == dtype and fits_kernels(param, grad, *buffers):
                ours.append([param, launch.dense(grad), *buffers])
            else:
                super().optimizer_steps(kernel, [[param, grad, *buffers]], *settings)
        if kernel == "adam_step":  # in float32, `1 - beta` would lose most of its digits
            settings = *[1 - beta for beta in settings[0]], *settings[1:]
        for first in range(0, len(ours), launch.MOST_PARAMETERS):
            some = ours[first : first + launch.MOST_PARAMETERS]
            count, numbers = sum(state[0].size for state in some), map(dtype.type, settings)
            self._launch(f"optimizers.{kernel}", dtype, count, launch.parameters_of(some), *numbers)


def _merged(program: Program) -> list[Call]:
    """The calls, in which BatchNorm's kernels and max pooling take on their neighbours' work."""
    calls = list(program.calls)
    for call in program.calls:
        y = call.outputs[-1]
        users = [other for other in calls if y in other.inputs]
        scaling = next((x for x in users if x.kernel == "norm_scale"), None)
        if call.kernel == "channel_moments" and scaling and scaling.inputs[1] in program.inputs:
            operands, outputs = [*call.inputs, scaling.inputs[1]], [*call.outputs, *scaling.outputs]
            calls[calls.index(call)] = Call("_statistics", operands, outputs, scaling.settings)
            calls.remove(scaling)
        is_for_norm = all(x.kernel.startswith("batch_norm_") and x.inputs[0] is y for x in users)
        if call.kernel == "relu_grad" and is_for_norm and y not in program.outputs:
            calls.remove(call)
            for user in users:
                operands, settings = call.inputs + user.inputs[1:], [*user.settings, user.kernel]
                calls[calls.index(user)] = Call("_gated", operands, user.outputs, settings)
        is_pooled = [x.kernel for x in [call, *users]] == ["conv", "max_pool"] and not call.relu
        if is_pooled and y.dtype.char in "fd" and y not in program.outputs:
            pair = call, calls.pop(calls.index(users[0]))
            calls[calls.index(call)] = Call("_pooled_conv", call.operands, users[0].outputs, pair)
    return calls


def _blocks(images: Array, channels: int, window: Window) -> list[slice]:
    """The batch in parts whose columns fit into `COLUMN_BYTES`. An empty batch is one part."""
    image_bytes = channels * window.cells * math.prod(window.output_size) * images.itemsize
    step = max(1, COLUMN_BYTES // image_bytes)
    return [slice(start, start + step) for start in range(0, max(len(images), 1), step)]


def _matrices(images: Array, window: Window, groups: int) -> Array:
    """`(N, ..., *O)` as one matrix per group, with a column for each window of each image."""
    split = images.ndim - window.rank
    moved = images.transpose(*range(1, split), 0, *range(split, images.ndim))  # (..., N, *O)
    rows = math.prod(images.shape[1:split]) // groups
    return moved.reshape(groups, rows, len(images) * math.prod(window.output_size))

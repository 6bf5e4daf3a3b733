"""The textbook kernels: short array code that NumPy and CuPy can both run.

Shapes: N is the batch, C the input channels and F the filters (output channels). `*I` and `*O` are
the input's and output's spatial sizes. A kernel has K offsets, and an image L windows.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidl.core import formulas
from minidl.core.formulas import Formula, Math
from minidl.core.resampling import Taps
from minidl.core.shapes import Shape
from minidl.core.window import Window

Array: TypeAlias = Any  # a NumPy or a CuPy array


class Kernels:
    """An array module, `xp`, and the kernels that the ops call. Arrays in, arrays out.

    Images arrive as `(N, C, *I)` with any strides. A kernel keeps its input's dtype, and only the
    three under "In place" change an argument. Every backend is a subclass.
    """

    name = "plain"
    device = "cpu"
    xp: Any = np

    def __repr__(self) -> str:
        return f"<{self.name} backend on {self.device}>"

    # Moving and making arrays

    def asarray(self, array: Array) -> Array:
        """`array` on this backend's device; no copy if it is already there."""
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> Array:
        """One of this backend's arrays as a NumPy array; no copy if it already is one."""
        return array

    def copy(self, x: Array) -> Array:
        """A copy of `x` in row-major order."""
        return x.copy()

    def unshared(self, x: Array) -> Array:
        """The elements of `x` in row-major memory that nothing else refers to."""
        return self.copy(x)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """`x` in another shape: a view if its strides allow that, otherwise a copy."""
        return x.reshape(shape)

    def dropout_mask(self, shape: Shape, keep: float, dtype: DTypeLike, seed: int) -> Array:
        """An array whose elements are `1 / keep` with probability `keep`, and otherwise zero."""
        kept = np.random.default_rng(seed).random(shape, np.float32) < keep
        return self.asarray(kept * np.asarray(1 / keep, dtype))

    # Convolution

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        """Copy every window of `x` into a column: `(N, C, *I)` to `(N, C, K, *O)`."""
        cols = self.xp.full((*x.shape[:2], window.cells, *window.output_size), pad_value, x.dtype)
        for offset, (windows, positions) in enumerate(window.overlaps):
            cols[:, :, offset, *windows] = x[:, :, *positions]
        return cols

    def col2im(self, cols: Array, window: Window) -> Array:
        """Add every column back where it came from: `(N, C, K, *O)` to `(N, C, *I)`."""
        x = self.xp.zeros((*cols.shape[:2], *window.input_size), cols.dtype)
        for offset, (windows, positions) in enumerate(window.overlaps):
            x[:, :, *positions] += cols[:, :, offset, *windows]
        return x

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        """Convolve `(N, C, *I)` with `(F, C / groups, *kernel)`, giving `(N, F, *O)`."""
        cols = _image_matrices(self.im2col(x, window), window, groups)  # (N, groups, C*K, L)
        filters = _filter_matrices(weight, groups)  # (groups, F, C*K), with C and F per group
        y = self.matmul(filters, cols)  # (N, groups, F, L)
        y = y.reshape(len(x), len(weight), *window.output_size)
        return y if bias is None else y + per_channel(bias, y)

    def conv_input_grad(self, grad: Array, weight: Array, window: Window, groups: int) -> Array:
        """The gradient of `conv` for its input: `(N, F, *O)` to `(N, C, *I)`."""
        filters = _filter_matrices(weight, groups).swapaxes(1, 2)  # (groups, C*K, F)
        cols = self.matmul(filters, _image_matrices(grad, window, groups))  # (N, groups, C*K, L)
        cols = cols.reshape(len(grad), weight.shape[1] * groups, window.cells, *window.output_size)
        return self.col2im(cols, window)

    def conv_weight_grad(self, x: Array, grad: Array, window: Window, groups: int) -> Array:
        """The gradient of `conv` for its weight, `(F, C / groups, *kernel)`."""
        rows = _image_matrices(self.im2col(x, window), window, groups).swapaxes(2, 3)
        per_image = self.matmul(_image_matrices(grad, window, groups), rows)  # (N, groups, F, C*K)
        shape = grad.shape[1], x.shape[1] // groups, *window.kernel_size
        return self.sum(per_image, (0,)).reshape(shape)

    # Pooling and resampling

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        """Each window's maximum and argmax, the first kernel offset that holds it: `(N, C, *O)`."""
        lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        cols = self.im2col(x, window, lowest)
        # Padding can tie with a window that holds nothing but `lowest`. A real pixel must win.
        is_real = self.im2col(self.xp.ones((1, 1, *window.input_size), np.uint8), window)
        argmax = self.xp.maximum(cols.argmax(axis=2), is_real.argmax(axis=2))
        return cols.max(axis=2), argmax.astype(np.min_scalar_type(window.cells - 1))

    def max_pool_grad(self, grad: Array, winners: Array, window: Window) -> Array:
        """Route each gradient to its argmax index, in `winners`: `(N, C, *O)` to `(N, C, *I)`."""
        cols = self.xp.where(argmax_mask(self.xp, winners, window), grad[:, :, None], 0)
        return self.col2im(cols, window)

    def sum_pool(self, x: Array, window: Window) -> Array:
        """Each window's sum: `(N, C, *I)` to `(N, C, *O)`."""
        return self.sum(self.im2col(x, window), (2,)).astype(x.dtype, copy=False)

    def spread(self, y: Array, window: Window) -> Array:
        """Sum pooling's backward: add each value to its whole window, `(N, C, *O)` to `(N, C, *I)`.

        With windows that tile the image, it is upsampling.
        """
        shape = *y.shape[:2], window.cells, *window.output_size
        return self.col2im(self.xp.broadcast_to(y[:, :, None], shape), window)

    def resample(self, x: Array, axis: int, taps: Taps) -> Array:
        """Give `axis` a new length, each new element being the weighted sum that `taps` states."""
        trailing = [1] * (x.ndim - axis - 1)
        weights = self.asarray(taps.weights).astype(x.dtype).reshape(*taps.weights.shape, *trailing)
        read = x.take(self.asarray(taps.indices), axis=axis)  # (..., new length, taps, ...)
        read = self.xp.where(weights == 0, 0, read)  # an unused tap must not pass on a NaN
        return self.sum(read * weights, (axis + 1,)).astype(x.dtype, copy=False)

    # Normalisation, activation and loss

    def channel_moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the biased variance of each channel of `(N, C, ...)`, both `(C,)`."""
        axes = other_axes(x)
        mean = x.mean(axis=axes, dtype=np.float64).astype(x.dtype)
        deviation = x - per_channel(mean, x)
        return mean, (deviation * deviation).mean(axis=axes, dtype=np.float64).astype(x.dtype)

    def norm_scale(self, variance: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        """For each channel, `1 / sqrt(variance + eps)`, and the weight times that."""
        inverse_std = 1 / self.xp.sqrt(variance + eps)
        return inverse_std, weight * inverse_std

    def batch_norm(self, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        """`(x - mean) * scale + bias`, with one mean, scale and bias for each channel."""
        return (x - per_channel(mean, x)) * per_channel(scale, x) + per_channel(bias, x)

    def batch_norm_grad(
        self, grad: Array, x: Array, mean: Array, inverse_std: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients for `x`, the weight and the bias, when the moments are those of `x`."""
        sums = self.batch_norm_sums(grad, x, mean, inverse_std)
        channels, count = (mean, inverse_std, weight, *sums), x.size // x.shape[1]
        return self.batch_norm_input_grad(grad, x, *channels, count), *sums

    def batch_norm_sums(
        self, grad: Array, x: Array, mean: Array, inverse_std: Array
    ) -> tuple[Array, Array]:
        """The gradients for BatchNorm's weight and bias, both `(C,)`."""
        normal = (x - per_channel(mean, x)) * per_channel(inverse_std, x)
        return self.sum(grad * normal, other_axes(x)), self.sum(grad, other_axes(x))

    def batch_norm_input_grad(self, grad: Array, x: Array, *terms: Any) -> Array:
        """That for its input, from `mean, inverse_std, weight, weight_grad, bias_grad, count`."""
        mean, inverse_std, weight, weight_grad, bias_grad = (per_channel(t, x) for t in terms[:5])
        # An element moves its own result, and all the others through the mean and the variance.
        through_moments = (bias_grad + (x - mean) * inverse_std * weight_grad) / terms[5]
        return (grad - through_moments) * (weight * inverse_std)

    def group_norm(self, x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
        """Normalise each image's `groups` of channels, then scale and shift each channel."""
        normal, _ = formulas.normalize_groups(x, groups, eps)
        return normal.reshape(x.shape) * per_channel(weight, x) + per_channel(bias, x)

    def group_norm_grad(
        self, grad: Array, x: Array, weight: Array, groups: int, eps: float
    ) -> tuple[Array, ...]:
        """Its gradient for `x`, and each image's part `(N, C)` of the weight's and the bias's."""
        return formulas.group_norm_grad(grad, x, weight, groups, eps)

    def activation(self, x: Array, formula: Formula) -> Array:
        """The value of `formula` at each element."""
        return formula.value(self._math(), x)

    def activation_grad(self, grad: Array, x: Array, formula: Formula) -> Array:
        """`grad` times the derivative of `formula` at `x`."""
        return grad * formula.derivative(self._math(), x)

    def _math(self) -> Math:
        return Math(self.xp.exp, self.xp.log1p, self.erf, self.sigmoid, self.xp.where)

    def sigmoid(self, x: Array) -> Array:
        """`1 / (1 + exp(-x))`, arranged so that no exponent is positive and none can overflow."""
        return self.xp.exp(self.xp.minimum(x, 0)) / (1 + self.xp.exp(-abs(x)))

    def relu(self, x: Array) -> Array:
        """`max(x, 0)`. NaN stays NaN."""
        return self.xp.maximum(x, 0)

    def relu_grad(self, grad: Array, y: Array) -> Array:
        """`grad`, but zero wherever `y`, the result of `relu`, is zero."""
        return self.xp.where(y <= 0, 0, grad)

    def erf(self, x: Array) -> Array:
        """The error function, which NumPy lacks."""
        return self.asarray(np.vectorize(math.erf, otypes=[x.dtype])(self.to_host(x)))

    def log_softmax(self, x: Array, axis: int) -> Array:
        """The logarithm of the `softmax`."""
        axis %= x.ndim
        shifted = x - x.max(axis=axis, keepdims=True)  # so that exp cannot overflow
        total = self.sum(self.xp.exp(shifted), (axis,))
        return shifted - self.xp.log(total).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])

    def softmax(self, x: Array, axis: int) -> Array:
        """The probabilities that the scores along `axis` stand for."""
        return self.xp.exp(self.log_softmax(x, axis))

    def one_hot(self, labels: Array, classes: int, dtype: DTypeLike) -> Array:
        """Labels `(N,)` as `(N, classes)`: a one in each label's place, and otherwise zeros."""
        return (labels[:, None] == self.xp.arange(classes)).astype(dtype)

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        """The loss `(N,)` of scores `(N, classes)` against target probabilities of that shape."""
        # A class that is ruled out by a score of -inf costs nothing unless it is a target.
        log_probabilities = self.xp.where(targets == 0, 0, self.log_softmax(logits, 1))
        return -self.sum(targets * log_probabilities, (1,))

    def cross_entropy_grad(self, grad: Array, logits: Array, targets: Array) -> Array:
        """The gradient for the scores, `(N, classes)`: their probabilities less the targets."""
        probabilities = self.xp.exp(self.log_softmax(logits, 1))
        return grad[:, None] * (probabilities * targets.sum(axis=1, keepdims=True) - targets)

    # General array work

    def matmul(self, a: Array, b: Array) -> Array:
        """The matrix product (GEMM) of the last two axes. The axes before them broadcast."""
        return a @ b

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        """The dense layer: `(N, inputs)` with `(outputs, inputs)` gives `(N, outputs)`."""
        y = self.matmul(x, weight.T)
        return y if bias is None else y + bias

    def sum(self, x: Array, axes: Shape) -> Array:
        """The sum over `axes`, which are sorted and not negative. They are dropped."""
        if x.dtype.kind != "f":
            return x.sum(axis=axes)
        return x.sum(axis=axes, dtype=np.float64).astype(x.dtype)  # a long float32 sum drifts

    def scalar(self, value: float, dtype: DTypeLike) -> Array:
        """An array without axes, which nobody may write to."""
        return self.xp.full((), value, dtype)

    def all_within(self, x: Array, low: float, high: float) -> bool:
        """Whether every element lies from `low` to `high`, both included. NaN does not."""
        return not x.size or bool(low <= x.min().item() and x.max().item() <= high)

    def gather(self, x: Array, key: tuple[Any, ...]) -> Array:
        """`x[key]`. An index out of range is an IndexError."""
        return x[key]

    def scatter_add(self, values: Array, key: tuple[Any, ...], shape: Shape) -> Array:
        """Zeros of `shape` with `values` added at `key`. A repeated index adds repeatedly."""
        if any(isinstance(index, self.xp.ndarray) for index in key):
            total = self.xp.zeros(shape, np.float64 if values.dtype.kind == "f" else values.dtype)
            self.xp.add.at(total, key, values.astype(total.dtype))
            return total.astype(values.dtype)
        total = self.xp.zeros(shape, values.dtype)
        total[key] = values
        return total

    # In place

    def assign(self, x: Array, key: tuple[Any, ...], values: Array) -> None:
        """`x[key] = values`, which may be a view of `x`. An index out of range is an IndexError."""
        x[key] = values

    def move_towards(self, average: Array, value: Array, share: float) -> None:
        """Update an exponential moving `average`, in which the new `value` has weight `share`."""
        average += share * (value - average)

    def update_running(
        self, running: Sequence[Array], moments: Sequence[Array], momentum: float, count: int
    ) -> None:
        """Move BatchNorm's running mean and unbiased variance towards those of `count` values."""
        self.move_towards(running[0], moments[0], momentum)
        self.move_towards(running[1], moments[1] * (count / (count - 1)), momentum)


def per_channel(values: Array, like: Array) -> Array:
    """`(C,)` as `(C, 1, ...)`, so that it broadcasts along the channels of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2))


def other_axes(x: Array) -> Shape:
    """All the axes of `(N, C, ...)` but the channels."""
    return (0, *range(2, x.ndim))


def argmax_mask(xp: Any, argmax: Array, window: Window) -> Array:
    """Max pooling's argmax indices `(N, C, *O)` as a mask over the columns, `(N, C, K, *O)`."""
    return argmax[:, :, None] == xp.arange(window.cells).reshape(-1, *[1] * window.rank)


def _image_matrices(images: Array, window: Window, groups: int) -> Array:
    """`(N, ..., *O)` as one matrix per image and group, with a column for each window."""
    rows = math.prod(images.shape[1 : -window.rank]) // groups
    return images.reshape(len(images), groups, rows, math.prod(window.output_size))


def _filter_matrices(weight: Array, groups: int) -> Array:
    """`(F, ...)` as one matrix per group, with a row for each filter."""
    return weight.reshape(groups, len(weight) // groups, -1)

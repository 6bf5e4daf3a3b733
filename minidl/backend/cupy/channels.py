"""The kernels of channels.cu: sums over each channel of `(N, C, ...)`, and BatchNorm."""

from typing import Any

from minidl.backend.cupy import launch
from minidl.backend.cupy.arrays import CupyArrays
from minidl.backend.cupy.launch import Launcher, dense, strides_of
from minidl.core import Array, Shape, ceil_div, other_axes

ELEMENTS_PER_PART, MAX_PARTS = 1 << 16, 256  # how a channel's sum is shared among blocks
ELEMENTS_PER_THREAD = 8  # at least, since one thread adds up all the others' sums


def fits_kernels(x: Array, *others: Array) -> bool:
    """Whether `x` is not empty, and all the arrays are float32 or all are float64."""
    dtype = x.dtype
    return x.size > 0 and dtype.char in "fd" and all(other.dtype == dtype for other in others)


class CupyChannels(CupyArrays):
    """Where a kernel takes `y`, that is the result of a ReLU which `grad` has yet to pass."""

    def __init__(self) -> None:
        super().__init__()
        self._launch = Launcher(self.xp)

    def sum(self, x: Array, axes: Shape) -> Array:
        if not (fits_kernels(x) and x.ndim and axes == other_axes(x)):
            return super().sum(x, axes)
        columns = x if x.ndim > 1 else x[:, None]  # a vector, as behind a mean loss
        return self._reduce("sum_elements", 1, columns)[0].reshape(x.shape[1:2])

    def channel_moments(self, x: Array) -> tuple[Array, Array]:
        if not fits_kernels(x):
            return super().channel_moments(x)
        count = x.size // x.shape[1]
        mean = self.sum(x, other_axes(x)) / count
        return mean, self._reduce("sum_squared_deviations", 1, x, mean)[0] / count

    def norm_scale(self, variance: Array, weight: Array, eps: float) -> Any:
        if not fits_kernels(variance, weight):
            return super().norm_scale(variance, weight, eps)
        results = tuple(self.xp.empty((2, weight.size), weight.dtype))
        arguments = dense(variance), dense(weight), weight.dtype.type(eps), *results
        self._launch("elementwise.norm_scale", weight.dtype, weight.size, *arguments)
        return results

    def _statistics(self, x: Array, weight: Array, eps: float) -> tuple[Array, ...]:
        """`channel_moments`, and then `norm_scale`: in one launch, if each sum has one part."""
        if fits_kernels(x, weight) and _count_parts(x) == 1:
            return self._reduce("moments", 4, x, dense(weight), x.dtype.type(eps))
        mean, variance = self.channel_moments(x)
        return mean, variance, *self.norm_scale(variance, weight, eps)

    def batch_norm(self, x: Array, mean: Any, scale: Any, bias: Any, relu: bool = False) -> Array:
        if not fits_kernels(x, mean, scale, bias):
            y = super().batch_norm(x, mean, scale, bias)
            return self.relu(y) if relu else y
        return self._per_element("batch_norm", x, *map(dense, (mean, scale, bias)), relu)

    def batch_norm_sums(self, grad: Any, x: Any, mean: Any, inverse_std: Any, y: Any = None) -> Any:
        if not fits_kernels(x, grad, mean, inverse_std):
            return super().batch_norm_sums(grad, x, mean, inverse_std)
        statistics = dense(mean), dense(inverse_std)
        return self._reduce("batch_norm_sums", 2, x, *_incoming(grad, y), *statistics)

    def batch_norm_input_grad(self, grad: Array, x: Array, *terms: Any, y: Array = None) -> Array:
        if not fits_kernels(x, grad, *terms[:5]):
            return super().batch_norm_input_grad(grad, x, *terms)
        return self._per_element("batch_norm_grad", x, *_incoming(grad, y), *map(dense, terms[:5]))

    def _gated(self, grad: Array, y: Array, *others: Any) -> Any:
        """`relu_grad(grad, y)`, and then the kernel of BatchNorm that the last argument names."""
        *arguments, name = others
        if not fits_kernels(y, grad, *arguments[:3]):
            return getattr(self, name)(self.relu_grad(grad, y), *arguments)
        return getattr(self, name)(grad, *arguments, y=y)

    def _reduce(self, kernel: str, results: int, x: Array, *more: Any) -> tuple[Array, ...]:
        rows, parts = _as_rows(x), _count_parts(x)
        batch, channels, length = rows.shape
        threads = min(ceil_div(batch * length, ELEMENTS_PER_THREAD), launch.THREADS)
        sums = [self.xp.empty((channels * parts,), x.dtype) for _ in range(results)]
        arguments = parts, batch, length, rows, strides_of(rows), *more, *sums
        self._launch.on_grid(f"channels.{kernel}", x.dtype, channels * parts, threads, *arguments)
        return tuple(x if parts == 1 else x.reshape(channels, parts).sum(axis=1) for x in sums)

    def _per_element(self, kernel: str, x: Array, *more: Any) -> Array:
        rows = _as_rows(x)
        batch, channels, length = rows.shape
        result = self.xp.empty((channels, batch, length), x.dtype)
        arguments = batch, length, rows, strides_of(rows), *more, result
        self._launch(f"channels.{kernel}", x.dtype, result.size, *arguments)
        return result.swapaxes(0, 1).reshape(x.shape)


def _count_parts(x: Array) -> int:
    return min(ceil_div(x.size // x.shape[1], ELEMENTS_PER_PART), MAX_PARTS)


def _incoming(grad: Array, y: Array) -> tuple[Any, ...]:
    grad = _as_rows(grad)
    gate = grad if y is None else _as_rows(y)
    return grad, strides_of(grad), gate, strides_of(gate), y is not None


def _as_rows(x: Array) -> Array:
    """`(N, C, ...)` as `(N, C, L)`."""
    return x.reshape(*x.shape[:2], -1)

"""Starts the kernels of channels.cu: sums over each channel of `(N, C, ...)`, and BatchNorm."""

from typing import Any

from minidl.backend.cupy import launch
from minidl.backend.cupy.launch import Launcher, dense, strides_of
from minidl.core.kernels import Array
from minidl.core.shapes import ceil_div

ELEMENTS_PER_PART, MAX_PARTS = 1 << 16, 256  # how a channel's sum is shared among blocks
ELEMENTS_PER_THREAD = 8  # at least, since one thread adds up all the others' sums


def fits_kernels(x: Array, *others: Array) -> bool:
    """Whether `x` is not empty, and all the arrays are float32 or all are float64."""
    dtype = x.dtype
    return x.size > 0 and dtype.char in "fd" and all(other.dtype == dtype for other in others)


class Channels:
    """The arrays must fit the kernels. `y` is the result of a ReLU that `grad` has yet to pass."""

    def __init__(self, cupy: Any, launcher: Launcher) -> None:
        self._cupy, self._launch = cupy, launcher

    def sums(self, x: Array) -> Array:
        """Each channel's sum, `(C,)`."""
        return self._reduce("sum_elements", 1, x)[0]

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Each channel's mean and biased variance."""
        count = x.size // x.shape[1]
        mean = self.sums(x) / count
        return mean, self._reduce("sum_squared_deviations", 1, x, mean)[0] / count

    def statistics(self, x: Array, weight: Array, eps: float) -> tuple[Array, ...]:
        """Both moments and the two results of `norm_scale`, if each sum has only one part."""
        return self._reduce("moments", 4, x, dense(weight), x.dtype.type(eps))

    def batch_norm(self, x: Array, *per_channel: Array, relu: bool = False) -> Array:
        """`(x - mean) * scale + bias`."""
        return self._map("batch_norm", x, *map(dense, per_channel), relu)

    def batch_norm_sums(
        self, grad: Array, x: Array, *statistics: Array, y: Array = None
    ) -> tuple[Array, ...]:
        """The gradients for the weight and the bias, given the mean and `inverse_std`."""
        return self._reduce("batch_norm_sums", 2, x, *_incoming(grad, y), *map(dense, statistics))

    def batch_norm_input_grad(self, grad: Array, x: Array, *terms: Any, y: Array = None) -> Array:
        """That for `x`, which is the whole batch, so the kernel knows the last term, the count."""
        return self._map("batch_norm_grad", x, *_incoming(grad, y), *map(dense, terms[:5]))

    def _reduce(self, kernel: str, results: int, x: Array, *more: Any) -> tuple[Array, ...]:
        rows, parts = _as_rows(x), count_parts(x)
        batch, channels, length = rows.shape
        threads = min(ceil_div(batch * length, ELEMENTS_PER_THREAD), launch.THREADS)
        sums = [self._cupy.empty((channels * parts,), x.dtype) for _ in range(results)]
        arguments = parts, batch, length, rows, strides_of(rows), *more, *sums
        self._launch.on_grid(f"channels.{kernel}", x.dtype, channels * parts, threads, *arguments)
        return tuple(x if parts == 1 else x.reshape(channels, parts).sum(axis=1) for x in sums)

    def _map(self, kernel: str, x: Array, *more: Any) -> Array:
        rows = _as_rows(x)
        batch, channels, length = rows.shape
        result = self._cupy.empty((channels, batch, length), x.dtype)
        arguments = batch, length, rows, strides_of(rows), *more, result
        self._launch(f"channels.{kernel}", x.dtype, result.size, *arguments)
        return result.swapaxes(0, 1).reshape(x.shape)


def count_parts(x: Array) -> int:
    """Among how many blocks of threads each channel's sum is divided."""
    return min(ceil_div(x.size // x.shape[1], ELEMENTS_PER_PART), MAX_PARTS)


def _incoming(grad: Array, y: Array) -> tuple[Any, ...]:
    grad = _as_rows(grad)
    gate = grad if y is None else _as_rows(y)
    return grad, strides_of(grad), gate, strides_of(gate), y is not None


def _as_rows(x: Array) -> Array:
    """`(N, C, ...)` as `(N, C, L)`."""
    return x.reshape(*x.shape[:2], -1)

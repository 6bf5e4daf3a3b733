"""Pooling over sliding windows, adaptive windows or the whole image, and unpooling."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minidl.core import Padding, Shape, Sizes, per_axis, resampling, with_hints
from minidl.core import window as windows
from minidl.core.functions import ones_like
from minidl.core.ops import elementwise, movement, pooling
from minidl.core.tensor import Operand, Tensor, as_float
from minidl.nn.functional import checks

OutputSize: TypeAlias = int | Sequence[int | None]


def max_pool(
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    data_format: str = "NCHW",
) -> Any:
    """Each window's maximum: `(N, C, *size)` to `(N, C, *output)`.

    NaN propagates, padding never wins, and the first maximum takes the whole gradient. With
    `return_indices`, returns the maxima and their flat positions in one channel's unpadded image.

    `kernel_size`, `stride` (by default the kernel's size), `padding` and `dilation` place the
    windows as in `conv`. `ceil_mode` adds a last window that overhangs the input.
    """
    x = checks.numeric("max_pool", x)
    options = kernel_size, stride, padding, dilation, ceil_mode
    images, window = checks.memoize(_geometry, "max_pool", x.shape, data_format, *options)
    x = images.to_channels_first(x)
    maxima, _ = pooling.MaxPool(window)(x)
    y = images.from_channels_first(maxima)
    if return_indices:
        return y, images.from_channels_first(x.apply(pooling.MaxPoolIndices(window)))
    return y


@with_hints
def avg_pool(
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: int | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """Each window's average: `(N, C, *size)` to `(N, C, *output)`.

    The divisor is the number of real pixels; with `exclusive=False`, PyTorch's default, of real and
    padded pixels; or `divisor_override`. Integers keep their dtype, and round half to even.

    `kernel_size`, `stride` (by default the kernel's size), `padding` and `dilation` place the
    windows as in `conv`. `ceil_mode` adds a last window that overhangs the input.
    """
    x = checks.numeric("avg_pool", x)
    options = kernel_size, stride, padding, dilation, ceil_mode
    images, window = checks.memoize(_geometry, "avg_pool", x.shape, data_format, *options)
    if divisor_override is not None:
        divisor_override = checks.positive("avg_pool", "divisor_override", divisor_override)
    op = pooling.AvgPool(window, exclusive, divisor_override)
    return images.from_channels_first(images.to_channels_first(x).apply(op))


def _geometry(
    op: str, shape: Shape, data_format: str, *options: Any
) -> tuple[checks.Images, windows.Window]:
    images = checks.images_of(op, shape, data_format)
    window = windows.pooling(f"{op} of {shape}", images.size, *options)
    window.check_size(op)
    return images, window


max_pool2d, avg_pool2d = checks.only_2d(max_pool), checks.only_2d(avg_pool)


def adaptive_max_pool(x: Operand, output_size: OutputSize, *, data_format: str = "NCHW") -> Tensor:
    """Maxima over windows chosen to give `(N, C, *output_size)`. None keeps an axis as it is."""
    x = checks.numeric("adaptive_max_pool", x)
    images = checks.images_of("adaptive_max_pool", x.shape, data_format)
    size = adaptive_size("adaptive_max_pool", images.size, output_size)
    checks.check_new_size("adaptive_max_pool", images.size, size)
    y = images.to_channels_first(x)
    # The maximum of a box is the maximum of its rows' maxima. Starting with the last axis makes
    # the first maximum in row-major order win.
    for axis in reversed(range(2, x.ndim)):
        table = checks.memoize(resampling.adaptive, y.shape[axis], size[axis - 2])
        indices = x.backend.asarray(table.indices)
        y = y.apply(movement.Index((*[slice(None)] * axis, indices))).max(axis + 1)
    return images.from_channels_first(y)


def adaptive_avg_pool(x: Operand, output_size: OutputSize, *, data_format: str = "NCHW") -> Tensor:
    """Averages over windows chosen to give `(N, C, *output_size)`. None keeps an axis as it is."""
    x = checks.numeric("adaptive_avg_pool", x)
    images = checks.images_of("adaptive_avg_pool", x.shape, data_format)
    size = adaptive_size("adaptive_avg_pool", images.size, output_size)
    checks.check_new_size("adaptive_avg_pool", images.size, size)
    axes = zip(images.size, size, strict=True)
    op = pooling.AdaptiveAvgPool(tuple(checks.memoize(resampling.adaptive, *axis) for axis in axes))
    return images.from_channels_first(images.to_channels_first(x).apply(op))


def adaptive_size(op: str, input_size: Shape, output_size: OutputSize) -> Shape:
    """`output_size` with one checked integer for each spatial axis."""
    if isinstance(output_size, Sequence) and len(output_size) == len(input_size):
        pairs = zip(input_size, output_size, strict=True)
        output_size = tuple(old if new is None else new for old, new in pairs)
    return per_axis(op, "output_size", output_size, len(input_size))


@with_hints
def global_max_pool(x: Operand, *, keepdims: bool = False, data_format: str = "NCHW") -> Tensor:
    """Each channel's maximum: `(N, C, *size)` to `(N, C)`; with `keepdims`, `(N, C, 1, ...)`."""
    x = checks.numeric("global_max_pool", x)
    return x.max(_spatial_axes("global_max_pool", x, data_format), keepdims)


@with_hints
def global_avg_pool(x: Operand, *, keepdims: bool = False, data_format: str = "NCHW") -> Tensor:
    """Each channel's average: `(N, C, *size)` to `(N, C)`, or with `keepdims` to `(N, C, 1, ...)`.

    Lin et al. (2014), "Network in network".
    """
    x = checks.numeric("global_avg_pool", x)
    axes = _spatial_axes("global_avg_pool", x, data_format)
    if x.dtype.kind == "f":
        return x.mean(axes, keepdims)
    rounded = adaptive_avg_pool(x, 1, data_format=data_format)
    return rounded if keepdims else rounded.squeeze(axes)


def _spatial_axes(op: str, x: Tensor, data_format: str) -> Shape:
    first = 1 if checks.images_of(op, x.shape, data_format).channels_last else 2
    return tuple(range(first, first + x.ndim - 2))


def max_unpool(
    x: Operand,
    indices: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Zeros `(N, C, *output_size)`, with each element of `(N, C, *size)` at its place in `indices`.

    `indices` is from `max_pool(return_indices=True)`, and `kernel_size`, `stride` and `padding` are
    that call's. If pooling was dilated, or cut off the end of the image, pass the image's size, or
    its whole shape, as `output_size`. Where overlapping windows name one place, it gets their mean.
    Zeiler and Fergus (2014).
    """
    op, x = "max_unpool", as_float(x)
    images = checks.images_of(op, x.shape, data_format)
    indices = checks.integers(op, "indices", indices, x.device)
    checks.check_shape(op, "indices", indices, x.shape)
    kernel = per_axis(op, "kernel_size", kernel_size, len(images.size))
    steps = kernel if stride is None else per_axis(op, "stride", stride, len(kernel))
    size = usual = unpooled_size(op, images.size, kernel, steps, padding)
    if output_size is not None:
        size = _spatial_size(op, output_size, images)
        is_near = all(abs(a - b) < step for a, b, step in zip(size, usual, steps, strict=True))
        if not (is_near or _fit_windows(images.to_channels_first(indices), size, steps, padding)):
            raise ValueError(
                f"{op}: output_size {size} must be within one stride, {steps}, of {usual}, or be "
                "the size of the image whose dilated pooling gave the indices"
            )
    checks.check_new_size(op, images.size, size)

    pixels = math.prod(size)
    values, places = (images.to_channels_first(part).flatten(2) for part in (x, indices))
    places = places.apply(elementwise.Bounded(f"{op}: for size {size}, indices", 0, pixels - 1))
    y = values.apply(movement.Put(2, pixels), places)
    # Windows overlap if they are longer than the stride, as dilated ones may be.
    if size != usual or any(step < length for step, length in zip(steps, kernel, strict=True)):
        y = y / ones_like(values).apply(movement.Put(2, pixels), places).clip(1)
    return images.from_channels_first(y.reshape(images.batch, images.channels, *size))


def unpooled_size(op: str, size: Shape, kernel: Shape, stride: Shape, padding: Sizes) -> Shape:
    """The smallest size that pools to `size`."""
    axes = zip(size, kernel, stride, per_axis(op, "padding", padding, len(size), 0), strict=True)
    return tuple((n - 1) * step + length - 2 * pad for n, length, step, pad in axes)


def _spatial_size(op: str, given: Sequence[int], images: checks.Images) -> Shape:
    if isinstance(given, Sequence) and len(given) == len(images.size) + 2:
        given = given[1:-1] if images.channels_last else given[2:]
    return per_axis(op, "output_size", given, len(images.size))


def _fit_windows(indices: Tensor, size: Shape, stride: Shape, padding: Sizes) -> bool:
    """Whether each index lies in its own window, if the windows are stretched to fill `size`."""
    positions = np.unravel_index(indices.numpy().clip(0, math.prod(size) - 1), size)
    windows, pads = np.indices(indices.shape[2:]), np.broadcast_to(padding, len(size))
    for position, window, n, step, pad in zip(positions, windows, size, stride, pads, strict=True):
        offsets, reach = position + pad - window * step, n + 2 * pad - window.max() * step
        if not ((offsets >= 0) & (offsets < reach)).all():
            return False
    return True

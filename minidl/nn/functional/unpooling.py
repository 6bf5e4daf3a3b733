"""Putting maxima back where they came from."""

import math
from collections.abc import Sequence

from minidl.functions import ones_like
from minidl.nn.functional import checks
from minidl.ops import lookup
from minidl.ops.elementwise import Bounded
from minidl.shapes import Shape, Sizes, per_axis
from minidl.tensor import Operand, Tensor, as_float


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
    that call's. Pooling may have cut off the end of the image: for its whole size, pass that size,
    or its whole shape, as `output_size`. Where overlapping windows name one place, it gets their
    mean. Zeiler and Fergus (2014).
    """
    op, x = "max_unpool", as_float(x)
    images = checks.images_of(op, x.shape, data_format)
    indices = checks.integers(op, "indices", indices, x.device)
    checks.check_shape(op, "indices", indices, x.shape)
    kernel = per_axis(op, "kernel_size", kernel_size, len(images.size))
    steps = kernel if stride is None else per_axis(op, "stride", stride, len(kernel))
    size = unpooled_size(op, images.size, kernel, steps, padding)
    if output_size is not None:
        size = _checked_size(op, output_size, size, steps, images)
    checks.check_new_size(op, images.size, size)

    pixels = math.prod(size)
    values, places = (images.to_channels_first(part).flatten(2) for part in (x, indices))
    places = places.apply(Bounded(f"{op}: for size {size}, indices", 0, pixels - 1))
    y = values.apply(lookup.Put(2, pixels), places)
    if any(step < length for step, length in zip(steps, kernel, strict=True)):
        y = y / ones_like(values).apply(lookup.Put(2, pixels), places).clip(1)
    return images.from_channels_first(y.reshape(images.batch, images.channels, *size))


def unpooled_size(op: str, size: Shape, kernel: Shape, stride: Shape, padding: Sizes) -> Shape:
    """The smallest size that pools to `size`."""
    axes = zip(size, kernel, stride, per_axis(op, "padding", padding, len(size), 0), strict=True)
    return tuple((n - 1) * step + length - 2 * pad for n, length, step, pad in axes)


def _checked_size(
    op: str, given: Sequence[int], least: Shape, stride: Shape, images: checks.Images
) -> Shape:
    if isinstance(given, Sequence) and len(given) == len(least) + 2:
        given = given[1:-1] if images.channels_last else given[2:]
    size = per_axis(op, "output_size", given, len(least))
    if any(abs(n - usual) >= step for n, usual, step in zip(size, least, stride, strict=True)):
        raise ValueError(
            f"{op}: output_size {size} must be within one stride, {stride}, of {least}"
        )
    return size

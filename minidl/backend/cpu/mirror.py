"""A convolution seen from its output.

At stride one, the input's gradient is itself a convolution, with the kernel mirrored. So either
side can be the one that is blown up into columns, and it pays to choose a far thinner one.
"""

import functools
import math

from minidl.backend.base import Array
from minidl.window import Window, span


def is_profitable(channels: int, filters: int, window: Window, groups: int) -> bool:
    """Whether this convolution is better computed as its mirror image."""
    return 4 * filters <= channels and groups == 1 and exists(window)


@functools.lru_cache(maxsize=256)
def is_profitable_for_input_grad(channels: int, filters: int, window: Window, groups: int) -> bool:
    """The mirror image needs no col2im, so it also pays wherever it is not much more work."""
    is_no_larger = math.prod(window.input_size) <= 1.1 * math.prod(window.output_size)
    is_even = is_no_larger and filters <= 2 * channels and groups == 1 and exists(window)
    return is_even or is_profitable(channels, filters, window, groups)


def exists(window: Window) -> bool:
    """Whether these windows have a mirror image."""
    return all(
        axis.stride == 1 and max(pair) < span(axis.kernel, axis.dilation)
        for axis, pair in zip(window.axes, window.padding, strict=True)
    )


@functools.lru_cache(maxsize=256)
def of_window(window: Window) -> Window:
    """The windows that lead from the output back to the input."""
    reaches = [span(axis.kernel, axis.dilation) - 1 for axis in window.axes]
    padding = tuple((n - a, n - b) for n, (a, b) in zip(reaches, window.padding, strict=True))
    size, kernel, stride = window.output_size, window.kernel_size, window.stride
    return Window(size, kernel, stride, padding, window.dilation, window.input_size)


def of_weight(weight: Array) -> Array:
    """`(F, C, *kernel)` as `(C, F, *kernel)`, with each kernel axis reversed."""
    return flipped(weight.swapaxes(0, 1))


def flipped(weight: Array) -> Array:
    """`(F, C, *kernel)` with each kernel axis reversed."""
    return weight[:, :, *[slice(None, None, -1)] * (weight.ndim - 2)]

"""A convolution seen from its output.

At stride one, the input's gradient is itself a convolution, with the kernel mirrored. That needs
im2col's copies in place of col2im's additions, which take NumPy three times as long.
"""

import functools
import math

import numpy as np

from minidl.backend.base import Array
from minidl.window import Window, span


def is_profitable(weight: Array, groups: int) -> bool:
    """Whether the mirror image copies few enough channels."""
    # Its padding would carry a NaN in the weight to pixels that it cannot reach.
    return len(weight) <= 2 * weight.shape[1] * groups and bool(np.isfinite(weight).all())


@functools.lru_cache(maxsize=256)
def of_window(window: Window) -> Window | None:
    """The windows that lead from the output back to the input, if there are about as many."""
    reaches = [span(axis.kernel, axis.dilation) - 1 for axis in window.axes]
    padding = tuple((n - a, n - b) for n, (a, b) in zip(reaches, window.padding, strict=True))
    size, kernel, stride = window.output_size, window.kernel_size, window.stride
    is_larger = math.prod(window.input_size) > 1.1 * math.prod(size)
    if is_larger or max(stride) > 1 or min(map(min, padding)) < 0:
        return None
    return Window(size, kernel, stride, padding, window.dilation, window.input_size)


def of_weight(weight: Array, groups: int) -> Array:
    """Each group's `(F, C, *kernel)` as `(C, F, *kernel)`, with each kernel axis reversed."""
    turned = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size).swapaxes(1, 2)
    return turned[..., ::-1].reshape(-1, turned.shape[2], *weight.shape[2:])

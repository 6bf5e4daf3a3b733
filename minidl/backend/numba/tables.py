"""A window's geometry as tables of flat positions, so that one kernel serves every rank."""

import functools
import math
from typing import NamedTuple

import numpy as np

from minidl.backend.base import Array, Backend
from minidl.backend.cpu import layout
from minidl.window import Window

WINDOWS_AT_A_TIME = 768  # as many images as hold about this many windows go through one product


@functools.lru_cache(maxsize=64)
def pixels_of_windows(window: Window) -> Array:
    """`(L, K)`: the pixel on which each element of each window lies, or -1 for padding."""
    numbers = np.arange(math.prod(window.input_size)).reshape(1, 1, *window.input_size)
    return Backend().im2col(numbers, window, -1).reshape(window.cells, -1).T.copy()


class Offsets(NamedTuple):
    """Positions in a few dense, padded images `(n, *size, C)` and their outputs `(n, *O, F)`."""

    images: int
    starts: Array  # (n * L,) each window's first element
    outputs: Array  # (n * L,) each window's first filter
    elements: Array  # (K * C / groups,) each entry of a column, from the window's start
    runs: Array  # where each stretch of `elements` that is dense in memory begins
    scattered_starts: (
        Array  # `starts` and `outputs`, in an order in which neighbours do not overlap
    )
    scattered_outputs: Array
    weight_rows: Array  # each entry's row in a weight (K * C / groups, F)

    @property
    def run_length(self) -> int:
        """How many entries of a column lie next to each other in the image."""
        return len(self.elements) // len(self.runs)


@functools.lru_cache(maxsize=64)
def offsets(window: Window, channels: int, filters: int, groups: int) -> Offsets:
    """The tables for a convolution of `channels` to `filters`."""
    images = max(1, WINDOWS_AT_A_TIME // math.prod(window.output_size))
    size = layout.padded_size(window)
    numbers = np.arange(images * math.prod(size)).reshape(images, *size, 1) * channels
    view = layout.windows_of(numbers, window)  # (n, *O, *kernel, 1)
    starts = view[..., *[0] * (window.rank + 1)].flatten()
    elements = (view[(0,) * (window.rank + 1)] + np.arange(channels // groups)).flatten()
    has_dense_rows = groups == 1 and window.dilation[-1] == 1
    run = channels * window.kernel_size[-1] if has_dense_rows else channels // groups
    outputs, weight_rows = np.arange(len(starts)) * filters, np.arange(len(elements)) * filters
    # Adding onto elements that were just stored stalls the processor, so go down bands of 12 rows.
    row, column = np.divmod(np.arange(len(starts)), window.output_size[-1])
    image, row = np.divmod(row, math.prod(window.output_size[:-1]))
    order = np.lexsort((row, column, row // 12, image))
    runs = elements[::run].copy()
    return Offsets(
        images, starts, outputs, elements, runs, starts[order], outputs[order], weight_rows
    )

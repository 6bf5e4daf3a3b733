"""im2col for a block of dense images `(n, *size, G * C)`, in two ways.

Both give a stack of matrices `(G, P, M, K * C)` with a row for each window: for each of G groups,
P matrices that hold M windows of K cells each.
"""

import functools
import math
from dataclasses import astuple

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned import blocks, layout
from minidl.backend.tuned.memory import empty
from minidl.window import Shape, Window

SHORTEST_RUN = 4  # with fewer channels than this, it is faster to copy along the image


class Columns:
    """A copy of every window, all in one matrix."""

    def __init__(self, window: Window, channels: int, groups: int) -> None:
        self.window, self.channels, self.groups = window, channels // groups, groups
        self.matrices = 1  # P
        self.copies = window.cells * math.prod(window.output_size) * channels  # for one image
        self.weight_axes = 0, *range(2, window.rank + 2), 1  # (F, C, *kernel) in a row's order

    def of(self, images: Array) -> Array:
        """The stack of matrices."""
        window, rank = self.window, self.window.rank
        cells = layout.windows_of(layout.padded(images, window), window)
        cells = cells.reshape(*cells.shape[:-1], self.groups, -1)  # (n, *O, *K, G, C)
        cells = cells.transpose(-2, *range(2 * rank + 1), -1)
        if self.groups == window.dilation[-1] == 1:
            cells = cells.reshape(*cells.shape[:-2], -1)  # a kernel row is one run
        return _copied(cells).reshape(self.groups, 1, -1, window.cells * self.channels)

    def beside(self, outputs: Array) -> Array:
        """A view of `(n, *O, G * F)` as `(G, P, M, F)`, with its rows in the same order."""
        filters = outputs.shape[-1] // self.groups
        return outputs.reshape(-1, self.matrices, self.groups, filters).transpose(2, 1, 0, 3)


class Strips(Columns):
    """Windows that lie side by side overlap, so let them share one copy of their cells.

    A strip is what one row of windows covers, copied column by column. In it each window is one
    run of memory, and the next starts `stride` columns further on:

        a b c d              a e b f c g d h
        e f g h     gives    [-----]            the first window of 2 x 2
                                 [-----]        the second

    Rows of one matrix must not overlap, so matrix `p` holds window `p` of every strip.
    """

    def __init__(self, window: Window, channels: int, groups: int) -> None:
        super().__init__(window, channels, groups)
        self.matrices, self.width = window.output_size[-1], layout.padded_size(window)[-1]
        self.column = window.cells // window.kernel_size[-1] * self.channels
        self.copies = math.prod(window.output_size[:-1]) * self.width * self.column * groups
        self.weight_axes = 0, window.rank + 1, *range(2, window.rank + 1), 1
        self.other_axes = Window(*(field[:-1] for field in astuple(window)))

    def of(self, images: Array) -> Array:
        images, size = layout.padded(images, self.window), images.itemsize
        count = len(images) * math.prod(self.other_axes.output_size)  # M
        if self.channels < SHORTEST_RUN:
            strips, strip_step, cell_step = self._strips_last(images), size, count * size
        else:
            strips = self._channels_last(images)
            strip_step, cell_step = self.width * self.column * size, size
        window_step = self.window.stride[-1] * self.column * cell_step
        shape = self.groups, self.matrices, count, self.window.cells * self.channels
        steps = strips.nbytes // self.groups, window_step, strip_step, cell_step
        return np.ndarray(shape, strips.dtype, strips, strides=steps)

    # Below, O and K leave out the last spatial axis, whose length is W.

    def _channels_last(self, images: Array) -> Array:
        """The strips as `(G, n, *O, W, *K, C)`."""
        cells = layout.windows_of(images.reshape(*images.shape[:-2], -1), self.other_axes)
        cells = cells.reshape(*cells.shape[:-1], self.width, self.groups, -1)
        rank = self.other_axes.rank
        outputs, kernel = range(rank + 1), range(rank + 1, 2 * rank + 1)
        return _copied(cells.transpose(-2, *outputs, -3, *kernel, -1))

    def _strips_last(self, images: Array) -> Array:
        """The strips as `(G, W, *K, C, n, *O)`."""
        rank = self.other_axes.rank
        lines = _copied(images.transpose(-2, -1, *range(rank + 1)))  # (W, G * C, n, *size)
        cells = layout.windows_of(lines.reshape(-1, *lines.shape[3:], 1), self.other_axes)
        cells = cells.reshape(self.width, self.groups, self.channels, -1, *cells.shape[1:-1])
        outputs, kernel = range(3, rank + 4), range(rank + 4, 2 * rank + 4)
        return _copied(cells.transpose(1, 0, *kernel, 2, *outputs))


@functools.lru_cache(maxsize=256)
def choose(window: Window, shape: Shape, filters: int, groups: int) -> Columns:
    """The faster way for images of `shape`."""
    if window.dilation[-1] == 1 and window.stride[-1] < window.kernel_size[-1]:
        strips = Strips(window, shape[-1], groups)
        # BLAS reads the filters anew for each matrix, which only a tall matrix makes up for.
        images = min(shape[0], max(1, blocks.BLOCK_BYTES // (8 * strips.copies)))
        if images * math.prod(window.output_size[:-1]) >= 2 * filters // groups:
            return strips
    return Columns(window, shape[-1], groups)


def _copied(view: Array) -> Array:
    copy = empty(view.shape, view.dtype)
    layout.copy_runs(copy, view)
    return copy

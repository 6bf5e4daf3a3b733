"""im2col for a block of dense images `(n, *size, G * C)`, in three ways.

Each gives a stack of matrices `(G, P, M, K * C)`: for each of G groups, P matrices, whose rows are
M windows of K elements.
"""

import functools
import math

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout
from minidl.backend.cpu.blocks import block_length
from minidl.window import Window

FEW_CHANNELS = 4  # with fewer, a pixel is too short a run, and copying along the image is faster
FEWEST_ROWS = 64  # in a matrix that is one of many


class Columns:
    """A copy of every window, all in one matrix."""

    def __init__(self, window: Window, channels: int, groups: int) -> None:
        self.window, self.groups, self.channels = window, groups, channels // groups
        self.depth = window.cells * self.channels  # K * C
        self.copies = math.prod(window.output_size) * self.depth * groups  # for one image
        self.weight_axes = 0, *range(2, window.rank + 2), 1  # (F, C, *kernel) in a row's order

    def of(self, images: Array) -> Array:
        """The stack of matrices."""
        elements = self._elements(images).transpose(-2, *range(2 * self.window.rank + 1), -1)
        if self.groups == self.window.dilation[-1] == 1:
            elements = layout.lines(elements)  # a kernel row is one run
        return layout.gathered(elements).reshape(self.groups, 1, -1, self.depth)

    def output_view(self, outputs: Array) -> Array:
        """A view of `(n, *O, G * F)` as `(G, P, M, F)`, with the windows in the same order."""
        return self._by_group(outputs, 1, -1).transpose(2, 0, 1, 3)

    def _elements(self, images: Array) -> Array:
        """A view as `(n, *O, *K, G, C)`."""
        elements = layout.windows_of(layout.padded(images, self.window), self.window)
        return elements.reshape(*elements.shape[:-1], self.groups, -1)

    def _by_group(self, outputs: Array, *leading: int) -> Array:
        return outputs.reshape(*leading, self.groups, outputs.shape[-1] // self.groups)


class ThinColumns(Columns):
    """For few channels. Each image has a matrix of its own, which is stored transposed."""

    def of(self, images: Array) -> Array:
        rank = self.window.rank
        outputs, kernel = range(1, rank + 1), range(rank + 1, 2 * rank + 1)
        elements = layout.gathered(self._elements(images).transpose(-2, 0, *kernel, -1, *outputs))
        return elements.reshape(self.groups, len(images), self.depth, -1).swapaxes(2, 3)

    def output_view(self, outputs: Array) -> Array:
        return self._by_group(outputs, len(outputs), -1).transpose(2, 0, 1, 3)


class Strips(Columns):
    """Windows that lie side by side overlap, so let them share one copy of their elements.

    A strip is what one row of windows covers, copied column by column. In it each window is one
    run of memory, and the next starts `stride` columns further on:

        a b c d              a e b f c g d h
        e f g h     gives    [-----]            the first window of 2 x 2
                                 [-----]        the second

    BLAS takes no matrix whose rows overlap, so matrix `p` holds window `p` of every strip.
    """

    def __init__(self, window: Window, channels: int, groups: int) -> None:
        super().__init__(window, channels, groups)
        self.across, self.width = layout.without_last_axis(window), layout.padded_size(window)[-1]
        self.strips = math.prod(self.across.output_size)  # in one image
        self.column = self.across.cells * self.channels
        self.copies = self.strips * self.width * self.column * groups
        self.weight_axes = 0, window.rank + 1, *range(2, window.rank + 1), 1

    def of(self, images: Array) -> Array:
        images, count = layout.padded(images, self.window), len(images) * self.strips
        if self.channels < FEW_CHANNELS:
            strips, strip_step, element_step = self._strips_last(images), 1, count
        else:
            strips, strip_step, element_step = (
                self._channels_last(images),
                self.width * self.column,
                1,
            )
        window_step = self.window.stride[-1] * self.column * element_step
        shape = self.groups, self.window.output_size[-1], count, self.depth
        steps = strips.size // self.groups, window_step, strip_step, element_step
        return np.ndarray(shape, strips.dtype, strips, strides=[n * strips.itemsize for n in steps])

    def output_view(self, outputs: Array) -> Array:
        return self._by_group(outputs, -1, self.window.output_size[-1]).transpose(2, 1, 0, 3)

    # Below, O and K leave out the last spatial axis, whose length is W.

    def _channels_last(self, images: Array) -> Array:
        """The strips as `(G, n, *O, W, *K, C)`."""
        rank = self.across.rank
        elements = layout.windows_of(layout.lines(images), self.across)
        elements = elements.reshape(*elements.shape[:-1], self.width, self.groups, -1)
        outputs, kernel = range(rank + 1), range(rank + 1, 2 * rank + 1)
        return layout.gathered(elements.transpose(-2, *outputs, -3, *kernel, -1))

    def _strips_last(self, images: Array) -> Array:
        """The strips as `(G, W, *K, C, n, *O)`."""
        rank = self.across.rank
        lines = layout.gathered(images.transpose(-2, -1, *range(rank + 1)))  # (W, G*C, n, *size)
        elements = layout.windows_of(lines.reshape(-1, *lines.shape[3:], 1), self.across)
        elements = elements.reshape(
            self.width, self.groups, self.channels, -1, *elements.shape[1:-1]
        )
        outputs, kernel = range(3, rank + 4), range(rank + 4, 2 * rank + 4)
        return layout.gathered(elements.transpose(1, 0, *kernel, 2, *outputs))


def choose(window: Window, x: Array, filters: int, groups: int) -> Columns:
    """The fastest way for the batch `x`."""
    whole, strips = _candidates(window, x.shape[-1], filters, groups)
    if strips is None:
        return whole
    images = block_length(len(x), 2 * strips.copies * x.itemsize)
    return strips if is_tall(images * strips.strips, filters // groups) else whole


def is_tall(rows: int, filters: int) -> bool:
    """Whether a matrix repays a call of its own to BLAS, which reads the filters anew each time."""
    return rows >= max(FEWEST_ROWS, 2 * filters)


@functools.lru_cache(maxsize=256)
def _candidates(
    window: Window, channels: int, filters: int, groups: int
) -> tuple[Columns, Strips | None]:
    """The better way to copy whole windows, and strips unless they cannot pay at any batch size."""
    windows, is_thin = math.prod(window.output_size), channels // groups < FEW_CHANNELS
    has_long_rows = groups == 1 and window.kernel_size[-1] * channels >= 2 * FEW_CHANNELS
    if is_thin and has_long_rows and max(window.stride) > 1:  # which breaks runs along the image
        return Columns(window, channels, groups), None
    way = ThinColumns if is_thin and is_tall(windows, filters // groups) else Columns
    whole, strips = way(window, channels, groups), Strips(window, channels, groups)
    # With strips the output is written out of order, which the copies that they save must repay.
    is_profitable = whole.copies - strips.copies > windows * filters
    return whole, strips if is_profitable and window.dilation[-1] == 1 else None

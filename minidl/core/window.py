"""Sliding-window arithmetic on integers, for im2col, convolution and pooling.

Along each axis, kernel offset `k` of window `o` lies on `o * stride + k * dilation - before`
in the input, where `before` is the padding in front. Everything here follows from that line.
"""

import itertools
import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from minidl._support.forking import cached_property
from minidl.core.shapes import Shape, Sizes, ceil_div, is_integer, per_axis

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
Pairs: TypeAlias = tuple[tuple[int, int], ...]

# Beyond these limits an argument is surely a mistake, which would exhaust time or memory.
MAX_WINDOW_ELEMENTS = 2**22  # a kernel of 2048 x 2048
MAX_CHANNEL_ELEMENTS = 2**32  # one channel of one image, padded or as columns


class Axis(NamedTuple):
    """The geometry of one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    windows: int

    def overlap(self, cell: int) -> tuple[slice, slice]:
        """The windows in which kernel offset `cell` lies on the real input, and its positions."""
        shift = cell * self.dilation - self.before
        first = max(0, ceil_div(-shift, self.stride))
        stop = min(self.windows, ceil_div(self.size - shift, self.stride))
        if stop <= first:
            return slice(0, 0), slice(0, 0)
        start, last = first * self.stride + shift, (stop - 1) * self.stride + shift
        return slice(first, stop), slice(start, last + 1, self.stride)

    def touches_input(self, window: int) -> bool:
        """Whether any of `window` lies on the real input."""
        start = window * self.stride - self.before
        k = max(0, ceil_div(-start, self.dilation))
        return k < self.kernel and start + k * self.dilation < self.size

    def has_empty_window(self) -> bool:
        """Whether some window lies wholly on padding."""
        # Between the first and the last window, only a wide dilation can step over the input.
        # There are `size` ways to land on it, so the next window either misses or starts a cycle.
        leading = min(self.windows, self.size + 1) if self.dilation > self.size else 1
        return not all(map(self.touches_input, itertools.chain(range(leading), [self.windows - 1])))


@dataclass(frozen=True)
class Window:
    """Where a kernel falls on an image. Every window kernel of a Backend is handed one.

    Each field has one entry per spatial axis, and those of `padding` are `(before, after)`.
    """

    input_size: Shape
    kernel_size: Shape
    stride: Shape
    padding: Pairs
    dilation: Shape
    output_size: Shape

    @cached_property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.input_size)

    @cached_property
    def cells(self) -> int:
        """The number of kernel offsets, K: the product of `kernel_size`."""
        return math.prod(self.kernel_size)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The same geometry, grouped by axis."""
        before = [pair[0] for pair in self.padding]
        fields = self.input_size, self.kernel_size, self.stride, self.dilation
        return tuple(map(Axis, *fields, before, self.output_size))

    @cached_property
    def overlaps(self) -> tuple[tuple[tuple[slice, ...], tuple[slice, ...]], ...]:
        """For each kernel offset in row-major order, `(windows, positions)`: two tuples of slices.

        `image[positions]` is what that offset sees in `output[windows]`. In all the other windows
        it sees padding. The slices are clipped to the image, so none can reach outside it.
        """
        along_axes = [[axis.overlap(k) for k in range(axis.kernel)] for axis in self.axes]
        return tuple(
            (tuple(windows for windows, _ in offset), tuple(positions for _, positions in offset))
            for offset in itertools.product(*along_axes)
        )

    @cached_property
    def margins(self) -> Pairs:
        """How far the windows really reach `(before, after)` the image, overhang included."""
        return tuple(
            (before, max(0, (windows - 1) * stride + span(kernel, dilation) - before - size))
            for size, kernel, stride, dilation, before, windows in self.axes
        )

    @cached_property
    def is_padded(self) -> bool:
        """Whether any window reaches outside the image."""
        return any(before or after for before, after in self.margins)

    @cached_property
    def is_tiling(self) -> bool:
        """Whether the windows lie side by side, and cover the image exactly."""
        are_adjacent = self.stride == self.kernel_size and max(self.dilation) == 1
        covered = self.cells * math.prod(self.output_size)
        return are_adjacent and not self.is_padded and covered == math.prod(self.input_size)

    @cached_property
    def channel_cells(self) -> int:
        """The elements of one channel of one image, padded or as columns, whichever are more."""
        padded = (n + sum(pair) for n, pair in zip(self.input_size, self.margins, strict=True))
        return max(math.prod(padded), self.cells * math.prod(self.output_size))

    def check_size(self, op: str) -> None:
        """Refuse a geometry that is too large to compute."""
        if self.cells > MAX_WINDOW_ELEMENTS or self.channel_cells > MAX_CHANNEL_ELEMENTS:
            raise ValueError(
                f"{op}: {self.output_size} windows of kernel {self.kernel_size} on size "
                f"{self.input_size} with padding {self.padding} are too large. The limits are "
                f"{MAX_WINDOW_ELEMENTS:,} elements a window and {MAX_CHANNEL_ELEMENTS:,} a channel"
            )

    def padding_as_input(self) -> "Window":
        """The same windows on the padded image. Only `ceil_mode`'s overhang stays outside."""
        size = tuple(n + sum(pair) for n, pair in zip(self.input_size, self.padding, strict=True))
        return replace(self, input_size=size, padding=((0, 0),) * self.rank)


def span(kernel: int, dilation: int) -> int:
    """The distance from a window's first pixel to its last, both included."""
    return (kernel - 1) * dilation + 1


def sliding(
    op: str,
    input_size: Shape,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Window:
    """The windows of `op` on an image of `input_size`. Bad geometry is a ValueError."""
    rank = len(input_size)
    size = per_axis(op, "the input's spatial size", input_size, rank)
    kernel = per_axis(op, "kernel_size", kernel_size, rank)
    stride = per_axis(op, "stride", stride, rank)
    pairs = parse_padding(op, padding, rank)
    dilation = per_axis(op, "dilation", dilation, rank)
    spans = tuple(map(span, kernel, dilation))
    if isinstance(pairs, str):  # "same"
        pairs, ceil_mode = tuple(map(_same_padding, size, spans, stride)), False
    output_size = tuple(map(_count_windows, size, spans, stride, pairs, [ceil_mode] * rank))
    if min(output_size) < 1:
        raise ValueError(
            f"{op}: no window fits: kernel {kernel} with dilation {dilation} spans {spans}, but "
            f"the input's spatial size is {size} with padding {pairs}. "
            "Use a smaller kernel or more padding, and check data_format"
        )
    return Window(size, kernel, stride, pairs, dilation, output_size)


def _same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    total = max(0, (ceil_div(size, stride) - 1) * stride + span - size)
    return total // 2, total - total // 2


def _count_windows(size: int, span: int, stride: int, pair: tuple[int, int], ceil: bool) -> int:
    room = size + sum(pair) - span
    if not ceil:
        return room // stride + 1
    steps = ceil_div(room, stride)
    starts_past_input = steps * stride - pair[0] >= size
    return steps if starts_past_input else steps + 1


def pooling(
    op: str,
    input_size: Shape,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Window:
    """Like `sliding`, but the stride defaults to the kernel and no window may be all padding."""
    check_ceil_mode(op, padding, ceil_mode)
    stride = kernel_size if stride is None else stride
    window = sliding(op, input_size, kernel_size, stride, padding, dilation, ceil_mode)
    if window.is_padded and any(axis.has_empty_window() for axis in window.axes):
        raise ValueError(
            f"{op}: with padding {window.padding}, kernel {window.kernel_size} and dilation "
            f"{window.dilation} on spatial size {input_size}, a window holds only padding. "
            "Use less padding"
        )
    return window


def check_ceil_mode(op: str, padding: Padding, ceil_mode: bool) -> None:
    """Refuse the one padding that contradicts `ceil_mode`."""
    if ceil_mode and isinstance(padding, str) and padding.lower() == "valid":
        raise ValueError(
            f'{op}: padding="valid" keeps windows inside the input, but ceil_mode=True lets them '
            "overhang. Use padding=0 with ceil_mode"
        )


def transposed(
    op: str,
    input_size: Shape,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
) -> Window:
    """The windows of the convolution that a transposed convolution runs backwards.

    So the result's `output_size` is our `input_size`, and its `input_size` is what we produce.
    """
    rank = len(input_size)
    size = per_axis(op, "the input's spatial size", input_size, rank)
    kernel = per_axis(op, "kernel_size", kernel_size, rank)
    stride = per_axis(op, "stride", stride, rank)
    dilation = per_axis(op, "dilation", dilation, rank)
    extra = per_axis(op, "output_padding", output_padding, rank, minimum=0)
    pairs = parse_padding(op, padding, rank)
    if isinstance(pairs, str):
        if any(extra):
            raise ValueError(f'{op}: padding="same" fixes the output size; drop output_padding')
        enlarged = tuple(n * step for n, step in zip(size, stride, strict=True))
        return sliding(op, enlarged, kernel, stride, pairs, dilation)
    if any(extra[i] >= max(stride[i], dilation[i]) for i in range(rank)):
        raise ValueError(
            f"{op}: output_padding {extra} must be below stride {stride} or dilation {dilation}"
        )
    enlarged = tuple(
        (size[i] - 1) * stride[i] + span(kernel[i], dilation[i]) - sum(pairs[i]) + extra[i]
        for i in range(rank)
    )
    if min(enlarged) < 1:
        raise ValueError(
            f"{op}: padding {pairs} crops away the whole output of kernel {kernel} on spatial "
            f"size {size}: its size would be {enlarged}. Use less padding"
        )
    return Window(enlarged, kernel, stride, pairs, dilation, size)


def parse_padding(op: str, padding: Any, rank: int) -> Pairs | str:
    """Any form of padding as one `(before, after)` pair per axis, or as "same"."""
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise ValueError(f'{op}: padding must be "same", "valid" or integers, got {padding!r}')
        return "same" if padding.lower() == "same" else ((0, 0),) * rank
    entries = list(padding) if isinstance(padding, Iterable) else [padding] * rank
    if len(entries) == 2 * rank and all(map(is_integer, entries)):
        entries = list(zip(entries[::2], entries[1::2], strict=True))
    if len(entries) != rank:
        raise ValueError(
            f"{op}: padding for {rank} spatial axes is one integer, {rank} integers, {rank} "
            f"(before, after) pairs or {2 * rank} integers, got {padding!r}"
        )
    if any(isinstance(entry, Sized) and len(entry) != 2 for entry in entries):
        raise ValueError(f"{op}: a pair in padding must be (before, after), got {padding!r}")
    pairs = (per_axis(op, "padding", entry, 2, minimum=0) for entry in entries)
    return tuple((before, after) for before, after in pairs)

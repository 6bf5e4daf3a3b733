"""Instructions for the three products of convolution.

A weight is rearranged as `(K, C, F)` where the lanes run over the filters, and as `(F, K, C)` where
they run along the image. C counts one group's channels.
"""

from typing import Any

import numpy as np

from minidl.backend.base import Array
from minidl.backend.numba import layout, tables
from minidl.backend.numba.instructions import Assembler, At, Each, image_size, pixel_count
from minidl.backend.numba.kernels import elementwise, pixels, products, sparse
from minidl.backend.numba.lanes import WIDTH
from minidl.backend.numba.lowering.dense import mode, strip_width, tile_shape
from minidl.backend.numba.lowering.flat import accumulator, permuted
from minidl.backend.numba.lowering.pooling import reading, sum_pixels
from minidl.backend.program import Variable
from minidl.shapes import Shape, ceil_div
from minidl.window import Window

KERNELS = "conv", "conv_input_grad", "conv_weight_grad", "mix_offsets"
FEWEST_WINDOWS = 64  # in one product, to repay reading the weights
SHORTEST_SPARSE_RUN = 3 * WIDTH  # a listed value has to serve a few whole vectors
BY_OFFSET, BY_FILTER = (2, 1, 0), (0, 2, 1)  # from (F, C, K), and back


class _Geometry:
    """The sizes and the tables of one convolution between `x` and `y`."""

    def __init__(
        self, code: Assembler, x: Variable, y: Variable, window: Window, groups: int
    ) -> None:
        self.code, self.window, self.groups = code, window, groups
        self.windows, self.filters = pixel_count(y), y.shape[1]
        self.channels, self.width = x.shape[1] // groups, self.filters // groups  # in one group
        self.weight_shape = self.filters, self.channels, window.cells
        self.is_depthwise = self.channels == self.width == 1 < groups
        self.images = code.tile(x, y, least=ceil_div(FEWEST_WINDOWS, self.windows))
        self.starts, self.column, self.runs = tables.offsets(
            window, self.images[1], x.shape[1], groups
        )
        self.depth, self.run_length = len(self.column), len(self.column) // len(self.runs)
        self.outputs = np.arange(len(self.starts)) * self.filters
        self.filter_rows = np.arange(self.width) * self.depth
        # The vectors that one window takes, with the lanes over the filters or along the runs
        self.by_filters = self.depth * ceil_div(self.width, WIDTH)
        self.by_runs = len(self.runs) * ceil_div(self.run_length, WIDTH)

    def padded(self, x: Variable) -> Variable:
        if not self.window.is_padded:
            return x
        padded = self.code.images(x.shape[1], layout.padded_size(self.window))
        sum_pixels(self.code, padded, x, tables.padding(self.window)[0])
        return padded

    def skips_zeros(self, is_sparse: bool) -> bool:
        return is_sparse and self.groups == 1 and self.run_length >= SHORTEST_SPARSE_RUN

    def sparse_product(
        self, by_window: bool, grad: Variable, x: Variable, weight: Variable
    ) -> None:
        code, read, written = (self.code, weight, x) if by_window else (self.code, x, weight)
        poisoned = Variable((1,), False) if by_window else code.images(1, ())
        count, items = (read.size, 1) if by_window else (Each(image_size(x)), None)
        code.emit(
            sparse.poison, read, count, poisoned, writes=[poisoned], items=items, images=self.images
        )
        code.emit(
            sparse.sparse_products(by_window, strip_width(self.run_length, 8)),
            *(grad, Each(self.windows), self.filters, self.starts),
            *(self.runs, len(self.runs), self.run_length, x, weight, poisoned),
            writes=[written],
            images=self.images,
        )


def conv(
    code: Assembler,
    y: Variable,
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    *,
    window: Window,
    groups: int,
    relu: bool = False,
) -> None:
    it = _Geometry(code, x, y, window, groups)
    if it.is_depthwise:
        _depthwise(it, y, x, tables.pixels_of_windows(window), weight, bias, relu)
        return
    has_few_filters = it.width * (it.by_runs + 10) < it.by_filters  # 10 to add up a vector's lanes
    weight = permuted(code, weight, it.weight_shape, BY_FILTER if has_few_filters else BY_OFFSET)
    x, step, rows = it.padded(x), 0, Each(it.windows)
    options: dict[str, Any] = {"images": it.images}
    if code.batch == 1:  # the threads divide the windows of the one image
        step, work = 24, it.windows * it.by_filters
        rows, options = Each(step, it.windows), {"items": ceil_div(it.windows, step), "work": work}
    for group in range(groups):
        first = group * it.width
        left = At(x, group * it.channels), At(it.starts, step=step), rows
        end = bias and At(bias, first), mode(relu)
        if has_few_filters:
            kernel = products.inner_products(8, 1)
            runs = it.runs, len(it.runs), it.run_length
            right: tuple[Any, ...] = *runs, At(weight, first * it.depth), it.filter_rows
            out: tuple[Any, ...] = At(y, first, step * it.filters), it.filters
        else:
            kernel = products.outer_products(*tile_shape(it.width))
            right = it.column, it.depth, At(weight, first), np.arange(it.depth) * it.filters
            out = At(y, first), At(it.outputs, step=step)
        code.emit(kernel, *left, *right, it.width, *out, *end, writes=[y], **options)


def conv_input_grad(
    code: Assembler,
    x: Variable,
    grad: Variable,
    weight: Variable,
    window: Window,
    groups: int,
    is_sparse: bool = False,
) -> None:
    """The filters are the depth. Adding each row of the product onto its window is col2im."""
    it = _Geometry(code, x, grad, window, groups)
    if it.is_depthwise:
        _depthwise(it, x, grad, tables.windows_by_offset(window), weight, None, False)
        return
    weight = permuted(code, weight, it.weight_shape, BY_FILTER)
    out = code.images(x.shape[1], layout.padded_size(window)) if window.is_padded else x
    code.emit(elementwise.clear, Each(image_size(out)), out, writes=[out])
    if it.skips_zeros(is_sparse):
        it.sparse_product(True, grad, out, weight)
    else:
        order = tables.apart(window, it.images[1])
        rows, starts, filters = it.outputs[order], it.starts[order], np.arange(it.width)
        for group, run in np.ndindex(groups, len(it.runs)):
            right = At(weight, group * it.width * it.depth + run * it.run_length)
            code.emit(
                products.outer_products(*tile_shape(it.run_length)),
                *(At(grad, group * it.width), rows, Each(it.windows), filters, it.width),
                *(right, it.filter_rows, it.run_length),
                *(At(out, group * it.channels + int(it.runs[run])), starts, None, products.ADD),
                writes=[out],
                images=it.images,
            )
    if window.is_padded:
        sum_pixels(code, x, out, tables.padding(window)[1])


def conv_weight_grad(
    code: Assembler,
    weight: Variable,
    x: Variable,
    grad: Variable,
    window: Window,
    groups: int,
    is_sparse: bool = False,
) -> None:
    """The windows are the depth. Each chunk has a total of its own, and those are added last."""
    it, total = _Geometry(code, x, grad, window, groups), accumulator(code, weight.size)
    order = BY_OFFSET
    if it.is_depthwise:
        kernel = pixels.depthwise_weight_grads(strip_width(groups, 2))
        code.emit(
            kernel, *reading(x, tables.pixels_of_windows(window)), grad, total, writes=[total]
        )
    elif it.skips_zeros(is_sparse):
        it.sparse_product(False, grad, it.padded(x), total)
        order = BY_FILTER
    elif 3 * (it.width + 1) * it.by_runs < it.by_filters:
        _weight_grad_by_runs(it, total, it.padded(x), grad)
        order = BY_FILTER
    else:
        x, rows = it.padded(x), np.arange(it.depth) * it.filters
        for group in range(groups):
            code.emit(
                products.outer_products(*tile_shape(it.width)),
                *(At(x, group * it.channels), it.column, it.depth, it.starts, Each(it.windows)),
                *(At(grad, group * it.width), it.outputs, it.width),
                *(At(total, group * it.width), rows, None, products.ADD),
                writes=[total],
                images=it.images,
            )
    permuted(code, total, tuple(it.weight_shape[axis] for axis in order), order, weight)


def _weight_grad_by_runs(it: _Geometry, total: Variable, x: Variable, grad: Variable) -> None:
    """For few filters: they are the rows, one at a time, and the lanes run along the image."""
    for group, run in np.ndindex(it.groups, len(it.runs)):
        out = At(total, group * it.width * it.depth + run * it.run_length)
        it.code.emit(
            products.outer_products(1, strip_width(it.run_length, 8)),
            *(
                At(grad, group * it.width),
                np.arange(it.width),
                it.width,
                it.outputs,
                Each(it.windows),
            ),
            *(At(x, group * it.channels + int(it.runs[run])), it.starts, it.run_length),
            *(out, it.filter_rows, None, products.ADD),
            writes=[total],
            images=it.images,
        )


def mix_offsets(
    code: Assembler, out: Variable, weight: Variable, matrix: Array, shape: Shape
) -> None:
    operands = *weight.shape[:2], weight, *matrix.shape, matrix.astype(np.int64), out
    code.emit(elementwise.mix_offsets, *operands, writes=[out], items=1)


def _depthwise(
    it: _Geometry,
    y: Variable,
    x: Variable,
    table: Array,
    weight: Variable,
    bias: Variable | None,
    relu: bool,
) -> None:
    weight = permuted(it.code, weight, it.weight_shape, BY_OFFSET)
    kernel = pixels.depthwise_convs(strip_width(it.groups, 2))
    it.code.emit(kernel, *reading(x, table), weight, bias, relu, y, writes=[y])

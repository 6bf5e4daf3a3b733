"""Instructions for the three products of convolution.

A weight is rearranged as `(K, C, F)` where the lanes run over the filters, and as `(F, K, C)` where
they run along the image. C counts one group's channels.
"""

from typing import Any

import numpy as np

from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, At, Each, image_size, pixel_count
from minidl.backend.numba.kernels import flat, pixels, products, sparse
from minidl.backend.numba.kernels.products import ADD, SET
from minidl.backend.numba.lanes import WIDTH
from minidl.backend.numba.lowering import winograd
from minidl.backend.numba.lowering.elementwise import fill
from minidl.backend.numba.lowering.gemm import ONCE, dots, product, strip_width, tile_shape
from minidl.backend.numba.lowering.pooling import reading
from minidl.backend.numba.lowering.weights import accumulator, permuted
from minidl.backend.numba.views import View, channels_last
from minidl.backend.program import Variable
from minidl.core import Array, ceil_div

FEWEST_WINDOWS = 64  # in one product, to repay reading the weights
SHORTEST_SPARSE_RUN = 3 * WIDTH  # a listed value has to serve a few whole vectors
SPARSE_SHARE, DENSE_SHARE = 0.45, 0.88  # of the direct time. Winograd's method has to take less
BY_OFFSET, BY_FILTER = (2, 1, 0), (0, 2, 1)  # from (F, C, K), and back


class _Geometry:
    """The sizes and the tables of one convolution between `x` and `y`."""

    def __init__(self, code: Assembler, x: View, y: View, *settings: Any) -> None:
        window, groups, *hint = settings  # without a plan, a hint says whether `y` is mostly zero
        self.code, self.window, self.groups = code, window, groups
        self.windows, self.filters = pixel_count(y), y.shape[1]
        self.channels, self.width = x.shape[1] // groups, self.filters // groups  # in one group
        self.weight_shape = self.filters, self.channels, window.cells
        self.is_depthwise = self.channels == self.width == 1 < groups
        self.images = code.tile(x, y, least=ceil_div(FEWEST_WINDOWS, self.windows))
        offsets = tables.offsets(window, self.images[1], x.shape[1], groups)
        self.starts, self.column, self.runs = offsets
        self.depth, self.run_length = len(self.column), len(self.column) // len(self.runs)
        self.outputs = np.arange(len(self.starts)) * self.filters
        self.filter_rows = np.arange(self.width) * self.depth
        # The vectors that one window takes, with the lanes over the filters or along the runs
        self.by_filters = self.depth * ceil_div(self.width, WIDTH)
        self.by_runs = len(self.runs) * ceil_div(self.run_length, WIDTH)
        is_sparse = groups == 1 and (any(hint) or y in code.sparse)
        self.skips_zeros = is_sparse and self.run_length >= SHORTEST_SPARSE_RUN

    def blank(self, x: View) -> tuple[View, View]:
        """Zeros of the size of `x` with its padding, and the part of them where `x` belongs."""
        whole = self.code.new((*x.shape[:2], *tables.padded_size(self.window)), channels_last(x))
        self.code.emit(flat.clear, Each(image_size(whole)), whole, writes=[whole])
        sides = zip(self.window.margins, x.shape[2:], strict=True)
        return whole, whole[..., *[slice(before, before + n) for (before, _), n in sides]]

    def padded(self, x: View) -> View:
        if not self.window.is_padded:
            return x
        whole, inside = self.blank(x)
        fill(self.code, inside, x)
        return whole

    def winograd_side(self) -> int:
        sizes = self.channels, self.filters, SPARSE_SHARE if self.skips_zeros else DENSE_SHARE
        return winograd.best_side(self.code, self.window, *sizes) if self.groups == 1 else 0

    def sparse_product(self, by_window: bool, grad: View, x: View, weight: Variable) -> None:
        code, read, written = (self.code, weight, x) if by_window else (self.code, x, weight)
        nan = Variable((1,), False) if by_window else code.new((code.batch,), [0])
        count, items = (read.size, 1) if by_window else (Each(image_size(x)), None)
        code.emit(sparse.poison, read, count, nan, writes=[nan], items=items, images=self.images)
        code.emit(
            sparse.sparse_products(by_window, strip_width(self.run_length, 8)),
            *(grad, Each(self.windows), self.filters, self.starts),
            *(self.runs, len(self.runs), self.run_length, x, weight, nan),
            writes=[written],
            images=self.images,
        )


def conv(code: Assembler, y: View, x: View, *arguments: Any, relu: bool = False) -> None:
    weight, bias, window, groups = arguments
    geo = _Geometry(code, x, y, window, groups)
    if geo.is_depthwise:
        _depthwise(geo, y, x, tables.pixels_of_windows(window), weight, bias, relu)
        return
    if side := geo.winograd_side():
        winograd.conv(code, y, x, weight, window, side, end=(bias, relu))
        return
    is_one_image = code.batch == groups == 1
    if is_one_image and pixel_count(x) == 1 and window.is_tiling:
        dots(code, y, x, weight, bias, relu)
        return
    # Adding up a vector's lanes costs about as much as 10 multiply-adds.
    has_few_filters = geo.width * (geo.by_runs + 10) < geo.by_filters
    weight = permuted(code, weight, geo.weight_shape, BY_FILTER if has_few_filters else BY_OFFSET)
    x, step, rows = geo.padded(x), 0, Each(geo.windows)
    if is_one_image and not has_few_filters and geo.filters >= 2 * max(geo.windows, 4 * WIDTH):
        product(code, y, x, geo.starts, geo.column, weight, bias, relu)  # it outweighs the image
        return
    options: dict[str, Any] = {"images": geo.images}
    if code.batch == 1:  # the threads divide the windows of the one image
        step, rows = 1, Each(1)
        options = {"items": geo.windows, "work": geo.windows * geo.by_filters}
    for group in range(groups):
        first = group * geo.width
        left = At(x, group * geo.channels), At(geo.starts, step=step), rows
        out = At(y, first), At(geo.outputs, step=step), bias and At(bias, first), SET + relu
        if has_few_filters:
            kernel, runs = products.inner_products(8, 1), (geo.runs, len(geo.runs), geo.run_length)
            right: Any = *runs, At(weight, first * geo.depth), geo.filter_rows, geo.width, *out
        else:
            kernel, columns = products.outer_products(*tile_shape(geo.width)), np.arange(geo.depth)
            right = geo.column, geo.depth, At(weight, first), columns * geo.filters, geo.width, *out
        code.emit(kernel, *left, *right, *ONCE, writes=[y], **options)


def conv_input_grad(code: Assembler, x: View, grad: View, weight: Any, *settings: Any) -> None:
    """The filters are the depth. Adding each row of the product onto its window is col2im."""
    geo, (window, groups, *_) = _Geometry(code, x, grad, *settings), settings
    if geo.is_depthwise:
        _depthwise(geo, x, grad, tables.windows_by_offset(window), weight, None, False)
        return
    if side := geo.winograd_side():
        winograd.conv(code, x, grad, weight, window, side)
        return
    weight = permuted(code, weight, geo.weight_shape, BY_FILTER)
    adds = geo.skips_zeros or not window.is_tiling
    out, inside = geo.blank(x) if window.is_padded else (x, x)
    if adds and out is x:
        code.emit(flat.clear, Each(image_size(x)), x, writes=[x])
    if geo.skips_zeros:
        geo.sparse_product(True, grad, out, weight)
    else:
        # Go down bands of 12 rows, as adding onto pixels that were only just stored would stall.
        i, width = np.arange(len(geo.starts)), window.output_size[-1]
        order = np.lexsort((i % width, i % geo.windows // (12 * width), i // geo.windows))
        rows, starts, filters = geo.outputs[order], geo.starts[order], np.arange(geo.width)
        for group, run in np.ndindex(groups, len(geo.runs)):
            right = At(weight, group * geo.width * geo.depth + run * geo.run_length)
            code.emit(
                products.outer_products(*tile_shape(geo.run_length)),
                *(At(grad, group * geo.width), rows, Each(geo.windows), filters, geo.width),
                *(right, geo.filter_rows, geo.run_length),
                *(At(out, group * geo.channels + int(geo.runs[run])), starts, None),
                *(ADD if adds else SET, *ONCE),
                writes=[out],
                images=geo.images,
            )
    if window.is_padded:
        fill(code, x, inside)


def conv_weight_grad(code: Assembler, weight: View, x: View, grad: View, *settings: Any) -> None:
    """The windows are the depth. Each chunk has a total of its own, and those are added last."""
    geo, (window, groups, *_) = _Geometry(code, x, grad, *settings), settings
    if side := geo.winograd_side():
        winograd.weight_grad(code, weight, x, grad, window, side)
        return
    has_few_filters = 3 * (geo.width + 1) * geo.by_runs < geo.by_filters
    is_plain = groups == 1 and not has_few_filters and not geo.skips_zeros
    is_heavy = is_plain and weight.size > 2 * grad.size
    total, order = Variable(weight.shape) if is_heavy else accumulator(code, weight.size), BY_OFFSET
    if is_heavy:  # it outweighs the images, so the threads divide its filters, and not the batch
        starts = tables.offsets(window, code.batch, geo.channels, 1)[0]
        product(code, total, geo.padded(x), geo.column, starts, grad)
    elif geo.is_depthwise:
        kernel = pixels.depthwise_weight_grads(strip_width(groups, 4))
        table = tables.pixels_of_windows(window)
        code.emit(kernel, *reading(x, table), grad, total, writes=[total])
    elif geo.skips_zeros:
        geo.sparse_product(False, grad, geo.padded(x), total)
        order = BY_FILTER
    elif has_few_filters:  # they are the rows, one at a time, and the lanes run along the image
        x, filters, order = geo.padded(x), np.arange(geo.width), BY_FILTER
        for group, run in np.ndindex(groups, len(geo.runs)):
            out = At(total, group * geo.width * geo.depth + run * geo.run_length)
            code.emit(
                products.outer_products(1, strip_width(geo.run_length, 8)),
                *(At(grad, group * geo.width), filters, geo.width, geo.outputs, Each(geo.windows)),
                *(At(x, group * geo.channels + int(geo.runs[run])), geo.starts, geo.run_length),
                *(out, geo.filter_rows, None, ADD, *ONCE),
                writes=[total],
                images=geo.images,
            )
    else:
        x, rows = geo.padded(x), np.arange(geo.depth) * geo.filters
        for group in range(groups):
            images = At(x, group * geo.channels)
            code.emit(
                products.outer_products(*tile_shape(geo.width)),
                *(images, geo.column, geo.depth, geo.starts, Each(geo.windows)),
                *(At(grad, group * geo.width), geo.outputs, geo.width),
                *(At(total, group * geo.width), rows, None, ADD, *ONCE),
                writes=[total],
                images=geo.images,
            )
    permuted(code, total, tuple(geo.weight_shape[axis] for axis in order), order, weight)


def _depthwise(geo: _Geometry, y: View, x: View, table: Array, weight: Any, *epilogue: Any) -> None:
    """The `epilogue` is a bias or None, and whether a ReLU follows."""
    weight = permuted(geo.code, weight, geo.weight_shape, BY_OFFSET)
    kernel = pixels.depthwise_convs(strip_width(geo.groups, 4))
    geo.code.emit(kernel, *reading(x, table), weight, *epilogue, y, writes=[y])

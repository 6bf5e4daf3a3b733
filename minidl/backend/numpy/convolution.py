"""Convolution as im2col + GEMM, on a cache-sized block of rows at a time.

Images are dense `(H, channels, W, N)`. Each row is copied once for each of the kernel's columns,
as `(H, kW, C, W', N)`. The kH rows under a row of windows are then im2col's matrix as they lie, so
rows of windows that overlap share one copy. Below, C and F count the channels and filters of one
of G groups, and L is `W' * N`. Backward rebuilds the columns instead of keeping them.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numpy import blas, layout
from minidl.backend.numpy.blocks import in_blocks
from minidl.core import Array, Axis, Window, ceil_div

FEWEST_COLUMNS = 64  # in a matrix that is one of many. BLAS reads the weights anew for each


def conv(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """`(H, channels, W, N)` to `(H', filters, W', N)`: im2col, then the product."""
    y = empty((window.output_size[0], len(weight), *window.output_size[1:], x.shape[-1]), x.dtype)
    filters = weight.reshape(groups, 1, -1, weight.shape[1], window.cells).swapaxes(3, 4)
    filters = filters.copy().reshape(*filters.shape[:3], -1)  # (G, 1, F, K*C)

    def block(rows: slice) -> None:
        _multiply(filters, _columns(x, window, groups, rows), _by_group(y[rows], groups))
        if bias is not None:
            lines = y[rows].reshape(-1, len(bias), y[0, 0].size)
            with layout.unbuffered():
                lines += bias[:, None]

    _in_blocks(block, len(y), x, y, window)
    return y


def conv_weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The weight's gradient, `(filters, C, K)`: im2col again, and a product over the windows."""

    def block(rows: slice) -> Array:
        columns, grads = _columns(x, window, groups, rows), _by_group(grad[rows], groups)
        if _is_narrow(grads.shape[2], grads):
            columns, grads = _joined(columns), _joined(grads)
        products = empty((*columns.shape[:3], grads.shape[2]), x.dtype)
        return np.matmul(columns, grads.swapaxes(2, 3), out=products).sum(axis=1)  # (G, K*C, F)

    total = _in_blocks(block, len(grad), x, grad, window)
    total = total.reshape(groups, window.cells, -1, total.shape[-1]).transpose(0, 3, 2, 1)
    return total.reshape(grad.shape[1], -1, window.cells)


def conv_input_grad(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """`(H', filters, W', N)` to `(H, channels, W, N)`: the product, then col2im.

    The rows of windows that cover one row of the image lie one after the other. So the product
    itself adds them up, which leaves col2im only the kernel's columns.
    """
    axis, across, channels = window.axes[0], layout.within_rows(window), weight.shape[1]
    x = empty((axis.size, channels * groups, *across.input_size, grad.shape[-1]), grad.dtype)
    filters = weight.reshape(groups, -1, channels, axis.kernel, across.cells)
    filters = filters.transpose(0, 4, 2, 3, 1)  # (G, kW, C, kH, F)
    filters = filters.take(_row_order(axis), axis=3).reshape(groups, 1, across.cells * channels, -1)
    grads, width = layout.dense(_by_group(grad, groups)), len(weight) // groups

    def block(rows: slice) -> None:
        target = x[rows].reshape(-1, groups, channels, *x.shape[2:]).swapaxes(0, 1)
        columns = empty((*target.shape[:2], filters.shape[2], grads.shape[-1]), x.dtype)
        for some, first, count, offset in _covering(axis, rows.start, rows.stop):
            out, step = columns[:, some], axis.dilation // math.gcd(axis.stride, axis.dilation)
            if count:
                covering = _stacked(grads, first, out.shape[1], 1, count, step)
                _multiply(filters[..., offset * width : (offset + count) * width], covering, out)
            else:
                out.fill(0)
        columns = columns.reshape(*target.shape[:2], -1, channels, *grad.shape[2:])
        target.fill(0)
        with layout.unbuffered():
            for k, (windows, positions) in enumerate(across.overlaps):
                covered = target[:, :, :, *positions]
                covered += columns[:, :, k, :, *windows]

    _in_blocks(block, len(x), x, grad, window)
    return x


def _columns(x: Array, window: Window, groups: int, rows: slice) -> Array:
    """im2col for some rows of windows: a matrix for each group and row, `(G, rows, K*C, L)`."""
    image = layout.padded(x, window, rows)
    view = layout.slide(image, window, first_axis=1)  # (*kW, H, channels, *W', N)
    rank, axis = window.rank - 1, window.axes[0]
    view = view.reshape(*view.shape[: rank + 1], groups, -1, *view.shape[rank + 2 :])
    copies = layout.dense(view.transpose(rank + 1, rank, *range(rank), *range(rank + 2, view.ndim)))
    copies = copies.reshape(groups, len(image), -1, math.prod(view.shape[rank + 3 :]))
    return _stacked(copies, 0, rows.stop - rows.start, axis.stride, axis.kernel, axis.dilation)


def _stacked(rows: Array, first: int, count: int, stride: int, height: int, step: int) -> Array:
    """From dense `(G, H, M, L)`, `count` matrices `(height * M, L)`. A view, if `step` is 1."""
    groups, _, depth, length = rows.shape
    row = depth * length * rows.itemsize
    steps = rows.nbytes // groups, stride * row, step * row, row // depth, rows.itemsize
    view = np.ndarray((groups, count, height, depth, length), rows.dtype, rows, first * row, steps)
    return view.reshape(groups, count, height * depth, length)


def _by_group(images: Array, groups: int) -> Array:
    """A view of `(rows, G * F, W', N)` as `(G, rows, F, L)`."""
    return images.reshape(len(images), groups, images.shape[1] // groups, -1).swapaxes(0, 1)


def _multiply(filters: Array, matrices: Array, out: Array) -> None:
    """`(G, 1, F, D) @ (G, rows, D, L)`."""
    if _is_narrow(filters.shape[2], matrices):
        product = np.matmul(filters, _joined(matrices))
        out[...] = product.reshape(len(out), out.shape[2], -1, out.shape[3]).swapaxes(1, 2)
    else:
        np.matmul(filters, matrices, out=out)


def _is_narrow(filters: int, matrices: Array) -> bool:
    return bool(matrices.shape[1] > 1 and matrices.shape[3] < max(FEWEST_COLUMNS, 2 * filters))


def _joined(matrices: Array) -> Array:
    """`(G, rows, D, L)` side by side, as `(G, 1, D, rows * L)`."""
    return layout.dense(matrices.swapaxes(1, 2)).reshape(len(matrices), 1, matrices.shape[2], -1)


def _row_order(axis: Axis) -> list[int]:
    """The kernel's rows, so that those which fall on one row of the image are side by side."""
    return sorted(range(axis.kernel), key=lambda k: (k * axis.dilation % axis.stride, -k))


@functools.lru_cache(maxsize=1024)
def _covering(axis: Axis, start: int, stop: int) -> list[tuple[slice, int, int, int]]:
    """The image's rows from `start` to `stop`, in runs that the same rows of the kernel fall on.

    Each has its rows, the first row of windows on the first of them, how many such rows there
    are, and where their kernel rows begin in `_row_order`.
    """

    def windows_on(row: int) -> list[tuple[int, int]]:
        starts = [row + axis.before - k * axis.dilation for k in _row_order(axis)]
        places = [divmod(start, axis.stride) for start in starts]
        return [(i, r) for i, (r, rest) in enumerate(places) if rest == 0 and 0 <= r < axis.windows]

    runs = []
    for phase in range(start, min(start + axis.stride, stop)):
        rows = range(phase, stop, axis.stride)
        for offsets, same in itertools.groupby(rows, lambda row: [i for i, _ in windows_on(row)]):
            first, *others = same
            some = slice(first - start, [first, *others][-1] + 1 - start, axis.stride)
            offset, window = windows_on(first)[0] if offsets else (0, 0)
            runs.append((some, window, len(offsets), offset))
    return runs


def _in_blocks(
    block: Callable[[slice], Array], rows: int, x: Array, y: Array, window: Window
) -> Array:
    copies = x.size * math.prod(window.kernel_size[1:]) // math.prod(window.stride[1:])
    with blas.limited(get_num_threads()):
        return in_blocks(block, rows, ceil_div((copies + y.size) * x.itemsize, rows))

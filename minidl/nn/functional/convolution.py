"""im2col and col2im, and convolution in both directions."""

import math
from typing import Any

import numpy as np

from minidl.core import Operand, Padding, Shape, Sizes, Tensor, as_tensor, per_axis
from minidl.core import window as windows
from minidl.core.ops import convolution, movement
from minidl.nn.functional import checks
from minidl.nn.functional.checks import Images
from minidl.nn.functional.linear import linear as linear  # released under this path too


def im2col(
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    pad_value: float = 0,
    data_format: str = "NCHW",
) -> Tensor:
    """Copy each of an image's L windows of K elements into a column.

    Channels first, `(N, C, *size)` gives `(N, C*K, L)`. Channels last, `(N, *size, C)` gives
    `(N, L, K*C)`.

    `kernel_size`, `stride` and `dilation` are one integer or one per axis. `padding` may also be
    `(before, after)` pairs, "same" or "valid". Padding holds `pad_value`. Chellapilla et al. (2006)
    made convolution a matrix product in this way.

    >>> F.im2col(minidl.tensor([[[1, 2, 3, 4]]]), 2)[0].tolist()
    [[1, 2, 3], [2, 3, 4]]
    """
    x = as_tensor(x)
    images = checks.images_of("im2col", x.shape, data_format)
    op = f"im2col of {x.shape}"
    options = kernel_size, stride, padding, dilation
    window = checks.memoize(windows.sliding, op, images.size, *options)
    window.check_size(op)
    movement.check_fill("im2col: pad_value", pad_value, x.dtype)
    cols = images.to_channels_first(x).apply(convolution.Im2Col(window, pad_value))  # (N, C, K, *O)
    rows, count = images.channels * window.cells, math.prod(window.output_size)
    if images.channels_last:
        return cols.transpose(0, *range(3, cols.ndim), 2, 1).reshape(images.batch, count, rows)
    return cols.reshape(images.batch, rows, count)


def col2im(
    cols: Operand,
    output_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """The adjoint of `im2col`: add each column back into an image of `output_size`.

    `(N, C*K, L)` gives `(N, C, *output_size)`; channels last, `(N, L, K*C)` gives
    `(N, *output_size, C)`. The sizes' length says how many spatial axes there are; if all are
    single integers, there are two.

    `kernel_size`, `stride`, `padding` and `dilation` are those that `im2col` was given.
    """
    cols, last = checks.numeric("col2im", cols), checks.is_channels_last("col2im", data_format)
    lengths = [np.size(s) for s in (output_size, kernel_size, stride, dilation) if np.ndim(s)]
    rank = int(lengths[0]) if lengths else 2
    if cols.ndim != 3 or rank not in (1, 2, 3):
        raise ValueError(
            f"col2im: expected columns with three axes and an output_size with one to three, "
            f"got shape {cols.shape} and {output_size}"
        )
    size = per_axis("col2im", "output_size", output_size, rank)
    options = kernel_size, stride, padding, dilation
    window = checks.memoize(windows.sliding, "col2im", size, *options)
    window.check_size("col2im")
    batch, rows, count = (cols.shape[i] for i in ((0, 2, 1) if last else (0, 1, 2)))
    if not rows or rows % window.cells or count != math.prod(window.output_size):
        raise ValueError(
            f"col2im: kernel {window.kernel_size} on size {size} makes "
            f"{math.prod(window.output_size)} columns of {window.cells} elements a channel, "
            f"but shape {cols.shape} in {data_format} holds {count} columns of {rows} elements"
            + ("" if lengths else f". For one spatial axis, write output_size=({output_size},)")
        )
    images = Images(batch, rows // window.cells, size, last)
    if last:
        cols = cols.reshape(batch, *window.output_size, window.cells, images.channels)
        cols = cols.transpose(0, rank + 2, rank + 1, *range(1, rank + 1))
    else:
        cols = cols.reshape(batch, images.channels, window.cells, *window.output_size)
    return images.from_channels_first(cols.apply(convolution.Col2Im(window)))


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Slide each filter over the images, and sum the products in each window.

    `(N, C, *size)` with weight `(F, C / groups, *kernel)` and bias `(F,)` gives `(N, F, *output)`.

        y[n, f, o] = bias[f] + sum(weight[f, c, k] * x[n, c, o * stride + k * dilation - padding])

    The sum is over the kernel offsets k, and over the channels c of filter f's group, one of
    `groups`. `stride` and `dilation` are one integer or one per axis. `padding`, with zeros, may
    also be `(before, after)` pairs, "same" or "valid". LeCun et al. (1989).
    """
    x, weight, *biases = checks.with_weights("conv", x, weight, bias)
    options = groups, data_format, stride, padding, dilation
    images, window = checks.memoize(_conv_geometry, x.shape, weight.shape, *options)
    for bias in biases:
        checks.check_shape("conv", "a bias", bias, weight.shape[:1])
    y = images.to_channels_first(x).apply(convolution.Conv(window, int(groups)), weight, *biases)
    return images.from_channels_first(y)


def _conv_geometry(
    shape: Shape, weight_shape: Shape, groups: int, data_format: str, *options: Any
) -> tuple[Images, windows.Window]:
    images = checks.images_of("conv", shape, data_format)
    groups = checks.positive("conv", "groups", groups)
    _check_filters("conv", images, weight_shape, groups)
    images.check_channels(f"conv with weight {weight_shape}", weight_shape[1] * groups)
    op = f"conv of {shape}"
    window = windows.sliding(op, images.size, weight_shape[2:], *options)
    window.check_size(op)
    return images, window


conv2d = checks.only_2d(conv)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Run a convolution backwards: each input pixel stamps the filters onto a larger image.

    `(N, C, *size)` with weight `(C, F / groups, *kernel)` and bias `(F,)` gives `(N, F, *output)`.

    This is the gradient of `conv` for its input, and `stride`, `padding`, `groups` and `dilation`
    are that convolution's. An axis of length n becomes
    `(n - 1) * stride + (kernel - 1) * dilation + 1 - 2 * padding + output_padding`. See Dumoulin
    and Visin (2016), "A guide to convolution arithmetic for deep learning".
    """
    op = "conv_transpose"
    x, weight, *biases = checks.with_weights(op, x, weight, bias)
    images = checks.images_of(op, x.shape, data_format)
    groups = checks.positive(op, "groups", groups)
    _check_filters(op, images, weight.shape, groups)
    images.check_channels(f"{op} with weight {weight.shape}", weight.shape[0])
    for bias in biases:
        checks.check_shape(op, "a bias", bias, (weight.shape[1] * groups,))
    op, options = f"{op} of {x.shape}", (stride, padding, output_padding, dilation)
    window = checks.memoize(windows.transposed, op, images.size, weight.shape[2:], *options)
    window.check_size(op)
    y = images.to_channels_first(x).apply(convolution.ConvTranspose(window, groups), weight)
    for bias in biases:
        y = y + bias.reshape(-1, *[1] * window.rank)
    return images.from_channels_first(y)


def _check_filters(op: str, images: Images, weight_shape: Shape, groups: int) -> None:
    shape = images.shape(images.size)
    if len(weight_shape) != len(shape) or 0 in weight_shape:
        raise ValueError(
            f"{op}: input {shape} needs a weight with {len(shape)} axes, none of them empty, "
            f"got {weight_shape}"
        )
    if weight_shape[0] % groups:
        raise ValueError(
            f"{op} of {shape}: {groups} groups do not divide axis 0 of weight {weight_shape}"
        )

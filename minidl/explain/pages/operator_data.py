"""The worked example that an operator's page shows for one setting, computed by minidl's own ops.

An index map comes from running the op on an image whose cells hold their own numbers. `dy`
stands in for the gradient that later layers would send back.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minidl.core import Padding, Shape, Sizes, Tensor, Window
from minidl.core import window as windows
from minidl.core.functions import ones_like, pad, tensor
from minidl.core.grad import grad
from minidl.nn import functional as F

Example: TypeAlias = dict[str, Any]


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Padding, dilation: Sizes
) -> Example:
    """Convolution of `(1, C, H, W)`, as windows and as a matrix product."""
    y = F.conv(x, weight, bias, stride, padding, dilation)
    dy = whole_numbers(y.shape, [-2, -1, 1, 2, 3])
    dx, dw, *db = grad(y, [x, weight] if bias is None else [x, weight, bias], gradient=dy)

    filters, kernel_size = len(weight), weight.shape[2:]
    window = windows.sliding("conv", x.shape[2:], kernel_size, stride, padding, dilation)
    cols = F.im2col(x, kernel_size, stride, padding, dilation)[0]  # (C*K, L)
    dcols = weight.reshape(filters, -1).T @ dy.reshape(filters, -1)  # (C*K, F) @ (F, L)
    operands = "x, w" if bias is None else "x, w, b"
    return {
        "code": f"y = F.conv({operands}, {stride=}, {padding=}, {dilation=})",
        **_windows(window, x, dx),
        **_arrays(w=weight, b=bias, cols=cols, y=y[0]),
        **_arrays(dw=dw, db=db[0] if db else None, dcols=dcols, dy=dy[0]),
    }


def pool(
    x: Tensor, mode: str, kernel_size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> Example:
    """Maximum or average pooling of `(1, C, H, W)`, as windows and as columns."""
    geometry = kernel_size, stride, padding
    channels, size = x.shape[1], x.shape[2:]

    def columns(image: Tensor, pad_value: int = 0) -> Tensor:
        cols = F.im2col(image, *geometry, dilation, pad_value=pad_value)
        return cols.reshape(channels, -1, cols.shape[-1])  # (C, K, L)

    # `takes_part` marks the entries of the columns that decide the output, and so get its gradient.
    if mode == "max":
        y, winners = F.max_pool(x, *geometry, dilation=dilation, return_indices=True)
        positions = _numbered(size).broadcast_to(x.shape)
        takes_part = columns(positions, pad_value=-1) == winners.reshape(channels, 1, -1)
    else:
        y = F.avg_pool(x, *geometry, dilation=dilation)
        takes_part = columns(ones_like(x)) == 1
    dy = whole_numbers(y.shape, range(1, 10))
    (dx,) = grad(y, [x], gradient=dy)
    shares = takes_part.astype(x.dtype)
    counts = shares.sum(1, keepdims=True)  # (C, 1, L)
    dcols = shares * dy.reshape(counts.shape) / counts

    window = windows.pooling("pool", size, *geometry, dilation)
    function = "max_pool" if mode == "max" else "avg_pool"
    return {
        "code": f"y = F.{function}(x, {kernel_size=}, {stride=}, {padding=}, {dilation=})",
        "mode": mode,
        "takesPart": _flat(shares),
        "counts": _flat(counts),
        **_windows(window, x, dx),
        **_arrays(cols=columns(x).reshape(channels * window.cells, -1), y=y[0]),
        **_arrays(dcols=dcols.reshape(channels * window.cells, -1), dy=dy[0]),
    }


def upsample(x: Tensor, mode: str, scale_factor: Any, align_corners: bool) -> Example:
    """Upsampling of `(1, C, H, W)`, and the matrix that it multiplies each channel by."""
    y = F.interpolate(x, None, scale_factor, mode, align_corners)
    dy = whole_numbers(y.shape, [1, 2, 3, 4])
    (dx,) = grad(y, [x], gradient=dy)

    # Row i of the matrix is the result for an image that is 1 in cell i and 0 elsewhere.
    cells = math.prod(x.shape[2:])
    impulses = tensor(np.eye(cells).reshape(cells, 1, *x.shape[2:]))
    shares = F.interpolate(impulses, None, scale_factor, mode, align_corners)
    return {
        "code": f"y = F.interpolate(x, {scale_factor=}, {mode=}, {align_corners=})",
        **_arrays(x=x[0], y=y[0], dx=dx[0], dy=dy[0], shares=shares.reshape(cells, -1)),
    }


def _windows(window: Window, x: Tensor, dx: Tensor) -> Example:
    """The padded image and gradient, and the flat index in them of each entry that im2col takes."""
    is_real, x, dx = (pad(z[0], [(0, 0), *window.padding]) for z in (ones_like(x), x, dx))
    numbers = _numbered(x.shape)[None]
    sources = F.im2col(numbers, window.kernel_size, window.stride, 0, window.dilation)
    return {
        "sources": _flat(sources),
        "isReal": _flat(is_real),
        "origin": [before for before, _ in window.padding],
        **_arrays(x=x, dx=dx),
    }


def _numbered(shape: Shape) -> Tensor:
    return tensor(np.arange(math.prod(shape)).reshape(shape))


def whole_numbers(shape: Shape, values: Sequence[int], seed: int = 2) -> Tensor:
    """Small whole numbers, for sums that can be checked by eye. minidl's own seed is left alone."""
    return tensor(np.random.default_rng(seed).choice(values, shape), "float64", requires_grad=True)


def _arrays(**tensors: Tensor | None) -> Example:
    return {
        name: None if x is None else {"shape": x.shape, "values": _flat(x)}
        for name, x in tensors.items()
    }


def _flat(x: Tensor) -> list[float | str]:
    return [json_number(value) for value in x.numpy().ravel().tolist()]


def json_number(value: float) -> float | str:
    """`value` in few characters. JSON has no NaN or infinity, so those go as JavaScript's names."""
    if not math.isfinite(value):
        return json.dumps(value)
    return int(value) if abs(value) < 1e15 and value == int(value) else float(f"{value:.6g}")

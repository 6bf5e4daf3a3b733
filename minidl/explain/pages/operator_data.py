"""A scene is all that an operator's page shows for one setting, worked out by minidl's own ops.

An index map comes from running the op on an image whose cells hold their own numbers.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl.core import window as windows
from minidl.core.functions import pad, tensor
from minidl.core.grad import grad
from minidl.core.shapes import Sizes
from minidl.core.tensor import Tensor
from minidl.core.window import Padding, Window
from minidl.nn import functional as F

Scene: TypeAlias = dict[str, Any]


def conv(
    x: Tensor,
    weight_for: Callable[[Sizes], Tensor],
    bias: Tensor | None,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
) -> Scene:
    """Convolution of `(1, C, H, W)`, as windows and as a matrix product."""
    weight = weight_for(kernel_size)
    y = F.conv(x, weight, bias, stride, padding, dilation)
    dy = _example_gradient(y, [-2, -1, 1, 2, 3])
    dx, dw, *db = grad(y, [x, weight] if bias is None else [x, weight, bias], gradient=dy)

    window = windows.sliding("conv", x.shape[2:], kernel_size, stride, padding, dilation)
    filters = len(weight)
    cols = F.im2col(x, kernel_size, stride, padding, dilation)[0]  # (C*K, L)
    dcols = weight.reshape(filters, -1).T @ dy.reshape(filters, -1)  # (C*K, F) @ (F, L)
    operands = "x, w" if bias is None else "x, w, b"
    return {
        "code": f"y = F.conv({operands}, {stride=}, {padding=}, {dilation=})",
        **_window_maps(x, window),
        "x": _array(_padded(x, window)),
        "w": _array(weight),
        "b": None if bias is None else _array(bias),
        "cols": _array(cols),
        "y": _array(y[0]),
        "dy": _array(dy[0]),
        "dcols": _array(dcols),
        "dx": _array(_padded(dx, window)),
        "dw": _array(dw),
        "db": _array(db[0]) if db else None,
    }


def pool(
    x: Tensor, mode: str, kernel_size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> Scene:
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
        takes_part = columns(tensor(np.ones(x.shape))) == 1
    dy = _example_gradient(y, [1, 2, 3, 4, 5, 6, 7, 8, 9])
    (dx,) = grad(y, [x], gradient=dy)
    shares = takes_part.astype(x.dtype)
    counts = shares.sum(1, keepdims=True)  # (C, 1, L)
    dcols = shares * dy.reshape(counts.shape) / counts

    window = windows.pooling("pool", size, *geometry, dilation)
    function = "max_pool" if mode == "max" else "avg_pool"
    return {
        "code": f"y = F.{function}(x, {kernel_size=}, {stride=}, {padding=}, {dilation=})",
        "mode": mode,
        **_window_maps(x, window),
        "takesPart": _flat(shares),
        "counts": _flat(counts),
        "x": _array(_padded(x, window)),
        "cols": _array(columns(x).reshape(channels * window.cells, -1)),
        "y": _array(y[0]),
        "dy": _array(dy[0]),
        "dcols": _array(dcols.reshape(channels * window.cells, -1)),
        "dx": _array(_padded(dx, window)),
    }


def upsample(x: Tensor, mode: str, scale_factor: Any, align_corners: bool) -> Scene:
    """Upsampling of `(1, C, H, W)`, and the matrix that it multiplies each channel by."""
    y = F.interpolate(x, None, scale_factor, mode, align_corners)
    dy = _example_gradient(y, [1, 2, 3, 4])
    (dx,) = grad(y, [x], gradient=dy)

    # Row i of the matrix is the result for an image that is 1 in cell i and 0 elsewhere.
    cells = math.prod(x.shape[2:])
    impulses = tensor(np.eye(cells).reshape(cells, 1, *x.shape[2:]))
    shares = F.interpolate(impulses, None, scale_factor, mode, align_corners)
    return {
        "code": f"y = F.interpolate(x, {scale_factor=}, {mode=}, {align_corners=})",
        "x": _array(x[0]),
        "shares": _array(shares.reshape(cells, -1)),
        "y": _array(y[0]),
        "dy": _array(dy[0]),
        "dx": _array(dx[0]),
    }


def _window_maps(x: Tensor, window: Window) -> Scene:
    """Where im2col takes each entry from, as a flat index into the padded image."""
    is_real = _padded(tensor(np.ones(x.shape)), window)
    numbers = _numbered(is_real.shape)[None]
    sources = F.im2col(numbers, window.kernel_size, window.stride, 0, window.dilation)
    return {
        "sources": _flat(sources),
        "isReal": _flat(is_real),
        "origin": [before for before, _ in window.padding],
    }


def _padded(x: Tensor, window: Window) -> Tensor:
    return pad(x[0], [(0, 0), *window.padding])


def _numbered(shape: tuple[int, ...]) -> Tensor:
    return tensor(np.arange(math.prod(shape)).reshape(shape))


def example(shape: tuple[int, ...], values: list[int], seed: int) -> NDArray[np.float64]:
    """Small whole numbers, for sums that can be checked by eye. minidl's own seed is left alone."""
    return np.random.default_rng(seed).choice(values, shape).astype(np.float64)


def _example_gradient(y: Tensor, values: list[int]) -> Tensor:
    """Stands in for the gradient that later layers would send back."""
    return tensor(example(y.shape, values, seed=2))


def _array(x: Tensor) -> dict[str, Any]:
    return {"shape": x.shape, "values": _flat(x)}


def _flat(x: Tensor) -> list[float | str]:
    return [json_number(value) for value in x.numpy().ravel().tolist()]


def json_number(value: float) -> float | str:
    """`value` in few characters. JSON has no NaN or infinity, so those go as JavaScript's names."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return int(value) if abs(value) < 1e15 and value == int(value) else float(f"{value:.6g}")

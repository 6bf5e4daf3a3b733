"""The pages for convolution, pooling and upsampling: their settings, and an example for each."""

import functools
import itertools
import json
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from minidl.core import Operand, Padding, Shape, Sizes, Tensor, Window, enable_grad, per_axis
from minidl.core import window as windows
from minidl.core.functions import ones_like, pad, tensor
from minidl.core.grad import grad
from minidl.explain.pages.page import Page, build
from minidl.nn import functional as F

# A page holds every number of every setting, and a reader has to be able to take them in.
MAX_CHANNELS = 4  # and filters
MAX_SIDE = 8
MAX_IMAGE = 1, MAX_CHANNELS, MAX_SIDE, MAX_SIDE
MAX_SETTING = 5  # kernel size, stride, padding and dilation
MAX_SCALE = 4

Example: TypeAlias = dict[str, Any]
_WINDOW_CHOICES: dict[str, Sequence[Any]] = {
    "kernel_size": [1, 2, 3],
    "stride": [1, 2, 3],
    "padding": [0, 1, 2, "same"],
    "dilation": [1, 2, 3],
}


def conv(
    x: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    kernel_size: Sizes | None = None,
    stride: Sizes = 1,
    padding: Padding = 1,
    dilation: Sizes = 1,
) -> Page:
    """A page on convolution, forward and backward, that opens at the given setting.

    `x` is `(H, W)`, `(C, H, W)` or `(1, C, H, W)`, with at most 4 channels of 8 by 8 cells.
    `weight` is `(kH, kW)`, `(C, kH, kW)` or `(F, C, kH, kW)`, with at most 4 filters, and `bias` is
    `(F,)`. Examples stand in for a missing `x` or `weight`. Your own `weight` fixes the kernel.
    """
    choices = dict(_WINDOW_CHOICES)
    filters = None
    if weight is not None:
        filters = _small("conv", "weight", weight, (MAX_CHANNELS,) * 2 + (MAX_SETTING,) * 2)
        own = filters.shape[2:]
        asked = own if kernel_size is None else kernel_size
        if per_axis("conv", "kernel_size", asked, 2) != own:
            raise ValueError(f"conv: kernel_size is {kernel_size}, but the weight's is {own}")
        kernel_size, choices["kernel_size"] = own, []
    if x is None:
        channels = 1 if filters is None else filters.shape[1]
        x = whole_numbers((channels, 5, 5), range(1, 10), seed=0)
    image = _small("conv", "x", x, MAX_IMAGE)
    biases = None if bias is None else _small("conv", "bias", bias, (MAX_CHANNELS,))

    def example(kernel_size: Sizes, **setting: Any) -> Example:
        count = 2 if biases is None else len(biases)
        shape = (count, image.shape[1], *per_axis("conv", "kernel_size", kernel_size, 2))
        weight = whole_numbers(shape, [-2, -1, 1, 2], seed=1) if filters is None else filters
        return _conv_example(image, weight, biases, **setting)

    kernel_size = 3 if kernel_size is None else kernel_size
    start = _window_setting("conv", kernel_size, stride, padding, dilation)
    title = "Convolution is a matrix product"
    return _page(title, ["windows.js", "conv.js"], example, choices, start)


def pool(
    x: Operand | None = None,
    *,
    mode: str = "max",
    kernel_size: Sizes = 3,
    stride: Sizes = 2,
    padding: Padding = 1,
    dilation: Sizes = 1,
) -> Page:
    """A page on "max" and "average" pooling, forward and backward, that opens at the given setting.

    `x` is `(H, W)`, `(C, H, W)` or `(1, C, H, W)`, with at most 4 channels of 8 by 8 cells.
    """
    modes = ["max", "average"]
    if mode not in modes:
        raise ValueError(f'pool: mode must be "max" or "average", got {mode!r}')
    if x is None:
        x = np.random.default_rng(3).permutation(36).reshape(6, 6)  # no ties
    example = functools.partial(_pool_example, _small("pool", "x", x, MAX_IMAGE))
    choices = {"mode": modes, **_WINDOW_CHOICES}
    start = {"mode": mode, **_window_setting("pool", kernel_size, stride, padding, dilation)}
    title = "Pooling reduces each window to one number"
    return _page(title, ["windows.js", "pool.js"], example, choices, start)


def upsample(
    x: Operand | None = None,
    *,
    mode: str = "nearest",
    scale_factor: float | Sequence[float] = 2,
    align_corners: bool = False,
) -> Page:
    """A page on "nearest" and "bilinear" upsampling, forward and backward.

    `x` is `(H, W)`, `(C, H, W)` or `(1, C, H, W)`, with at most 4 channels of 8 by 8 cells.
    `scale_factor` is at most 4.
    """
    factors = np.ravel(scale_factor).tolist()
    if any(isinstance(factor, numbers.Real) and float(factor) > MAX_SCALE for factor in factors):
        raise ValueError(f"upsample: a page takes a scale_factor up to {MAX_SCALE}, got {factors}")
    image = _small("upsample", "x", [[16, 48, 0], [64, 32, 80]] if x is None else x, MAX_IMAGE)
    choices: dict[str, Sequence[Any]] = {
        "mode": ["nearest", "bilinear"],
        "scale_factor": [1.5, 2, 3],
        "align_corners": [False, True],
    }
    start = {
        "mode": "bilinear" if mode == "linear" else mode,
        "scale_factor": tuple(factors) if np.ndim(scale_factor) else factors[0],
        "align_corners": bool(align_corners),
    }
    example = functools.partial(_upsample_example, image)
    return _page("Upsampling copies or blends cells", ["upsample.js"], example, choices, start)


@enable_grad()
def _page(
    title: str,
    scripts: list[str],
    example: Callable[..., Example],
    choices: dict[str, Sequence[Any]],
    start: dict[str, Any],
) -> Page:
    """An example for each combination of `choices`, to which `start`'s values are added."""
    example(**start)  # a mistake in the caller's own setting is raised, not displayed
    choices = {
        name: values if start[name] in values else [*values, start[name]]
        for name, values in choices.items()
    }
    found = {}
    for values in itertools.product(*choices.values()):
        key = ";".join(map(str, values))
        try:
            found[key] = example(**dict(zip(choices, values, strict=True)))
        except ValueError as error:
            found[key] = {"error": str(error)}
    settings = [
        {"name": name, "choices": list(map(str, values)), "start": values.index(start[name])}
        for name, values in choices.items()
    ]
    data = {"settings": settings, "examples": found}
    return build(title, data, "operator.css", ["board.js", *scripts, "operator.js"])


def _window_setting(
    op: str, kernel_size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> dict[str, Any]:
    """The checked arguments, each in its shortest spelling: 3 for (3, 3)."""
    setting: dict[str, Any] = {
        "kernel_size": per_axis(op, "kernel_size", kernel_size, 2),
        "stride": per_axis(op, "stride", stride, 2),
        "padding": windows.parse_padding(op, padding, 2),
        "dilation": per_axis(op, "dilation", dilation, 2),
    }
    for name, value in setting.items():
        if value != "same":
            setting[name] = got = _shortest(value)
            if np.max(value) > MAX_SETTING:
                raise ValueError(f"{op}: a page takes a {name} up to {MAX_SETTING}, got {got}")
    return setting


def _shortest(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    first, second = map(_shortest, value)
    if isinstance(first, tuple) or isinstance(second, tuple):
        return value
    return first if first == second else (first, second)


def _small(op: str, name: str, value: Operand, limit: Shape) -> Tensor:
    """A float64 copy of `value` with leading axes added, if no axis is longer than `limit`'s."""
    given = np.shape(value)
    shape = (1,) * (len(limit) - len(given)) + given
    if not min(2, len(limit)) <= len(given) <= len(limit) or 0 in shape:
        raise ValueError(
            f"{op}: expected {name} with the last {min(2, len(limit))} or more axes of a shape "
            f"such as {limit}, none of them empty, got shape {given}"
        )
    if any(length > most for length, most in zip(shape, limit, strict=True)):
        raise ValueError(
            f"{op}: a page takes {name} up to shape {limit}, channels first, got {given}. "
            "Pass a slice of it"
        )
    array = value.numpy() if isinstance(value, Tensor) else tensor(value, "float64").numpy()
    return tensor(array.reshape(shape), "float64", requires_grad=True)


# The worked examples, computed by minidl's own ops. An index map comes from an image whose cells
# hold their own numbers. `dy` stands in for the gradient that later layers would send back.


def _conv_example(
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


def _pool_example(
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


def _upsample_example(x: Tensor, mode: str, scale_factor: Any, align_corners: bool) -> Example:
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

"""Nearest and linear interpolation."""

import math
import numbers
from collections.abc import Iterable, Sequence

from minidl import taps
from minidl import window as windows
from minidl.nn.functional import checks
from minidl.ops import pooling
from minidl.shapes import MAX_NUMBER, Shape, Sizes, per_axis
from minidl.tape import Op
from minidl.tensor import Operand, Tensor


def interpolate(
    x: Operand,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Resize `(N, C, *input)` to `(N, C, *size)`, or to `floor(input * scale_factor)`.

    `mode` is "nearest", or "linear" (also spelt "bilinear" and "trilinear"). With `align_corners`
    the corner pixels' centres stay in place, and without it the image's outer edges do.
    """
    x, mode = checks.numeric("interpolate", x), checked_mode("interpolate", mode, align_corners)
    options = size, scale_factor, mode, align_corners, data_format
    images, op = x.backend.memoize(_choose_op, x.shape, *options)
    if mode == "linear" and x.dtype.kind != "f":
        raise TypeError(
            f'interpolate: linear mode needs floats, got {x.dtype}. Use x.astype("float32")'
        )
    return images.from_channels_first(images.to_channels_first(x).apply(op))


def _choose_op(
    shape: Shape,
    size: Sizes | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool,
    data_format: str,
) -> tuple[checks.Images, Op]:
    images = checks.images_of("interpolate", shape, data_format)
    size, factors = _new_size(images.size, size, scale_factor)
    checks.check_new_size("interpolate", images.size, size)
    axes = list(zip(images.size, size, factors or [None] * len(size), strict=True))
    if mode == "linear":
        tables = [taps.linear(*axis, align_corners) for axis in axes]
    elif all(new % old == 0 and factor in (None, new // old) for old, new, factor in axes):
        window = windows.pooling("interpolate", size, [new // old for old, new, _ in axes])
        window.check_size("interpolate")
        return images, pooling.Upsample(window)
    else:
        tables = [taps.nearest(*axis) for axis in axes]
    return images, pooling.Interpolate(tables, mode, align_corners, factors)


def checked_mode(op: str, mode: str, align_corners: bool) -> str:
    """`mode` as "nearest" or "linear"."""
    if mode not in ("nearest", "linear", "bilinear", "trilinear"):
        raise ValueError(f"{op}: mode must be nearest, linear, bilinear or trilinear, got {mode!r}")
    if mode == "nearest" and align_corners:
        raise ValueError(f'{op}: align_corners has a meaning only with mode="linear"')
    return "nearest" if mode == "nearest" else "linear"


def _new_size(
    old: Shape, size: Sizes | None, scale_factor: float | Sequence[float] | None
) -> tuple[Shape, tuple[float, ...] | None]:
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if scale_factor is None:
        return per_axis("interpolate", "size", size, len(old)), None
    factors = (
        list(scale_factor) if isinstance(scale_factor, Iterable) else [scale_factor] * len(old)
    )
    if len(factors) != len(old) or not all(
        isinstance(factor, numbers.Real) and 0 < factor <= MAX_NUMBER for factor in factors
    ):
        raise ValueError(
            f"interpolate: scale_factor for size {old} must be one positive number up to "
            f"{MAX_NUMBER:,}, or {len(old)} of them, got {scale_factor!r}"
        )
    factors = list(map(float, factors))  # a NumPy factor would multiply in its own narrow dtype
    new = tuple(math.floor(n * factor) for n, factor in zip(old, factors, strict=True))
    if min(new) < 1:
        raise ValueError(f"interpolate: scale_factor {scale_factor} shrinks size {old} to {new}")
    return new, tuple(factors)

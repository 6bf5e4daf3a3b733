"""Changing an image's size: by interpolation, or by trading channels for pixels."""

import math
import numbers
from collections.abc import Iterable, Sequence

from minidl.core import Op, Operand, Tensor, as_tensor, resampling
from minidl.core import window as windows
from minidl.core.ops import pooling
from minidl.core.shapes import MAX_NUMBER, Shape, Sizes, per_axis
from minidl.nn.functional import checks

_MODES = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}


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

    `mode` is "nearest", "linear" (also spelt "bilinear" and "trilinear"), or "bicubic", which may
    overshoot the input's range. With `align_corners` the corner pixels' centres stay in place, and
    without it the image's outer edges do.
    """
    op = "interpolate"
    x, mode = checks.numeric(op, x), checked_mode(op, mode, align_corners)
    options = size, scale_factor, mode, align_corners, data_format
    images, resize = checks.memoize(_choose_op, x.shape, *options)
    if mode != "nearest" and x.dtype.kind != "f":
        raise TypeError(f'{op}: {mode} mode needs floats, got {x.dtype}. Use x.astype("float32")')
    return images.from_channels_first(images.to_channels_first(x).apply(resize))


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
    if mode != "nearest":
        blend = resampling.linear if mode == "linear" else resampling.cubic
        tables = [blend(*axis, align_corners) for axis in axes]
    elif all(new % old == 0 and factor in (None, new // old) for old, new, factor in axes):
        window = windows.pooling("interpolate", size, [new // old for old, new, _ in axes])
        window.check_size("interpolate")
        return images, pooling.Upsample(window)
    else:
        tables = [resampling.nearest(*axis) for axis in axes]
    return images, pooling.Interpolate(tuple(tables), mode, align_corners, factors)


def checked_mode(op: str, mode: str, align_corners: bool) -> str:
    """`mode` as "nearest", "linear" or "cubic"."""
    if mode not in tuple(_MODES):
        raise ValueError(f"{op}: mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if mode == "nearest" and align_corners:
        raise ValueError(f'{op}: align_corners has no meaning with mode="nearest"')
    return _MODES[mode]


def _new_size(
    old: Shape, size: Sizes | None, scale_factor: float | Sequence[float] | None
) -> tuple[Shape, tuple[float, ...] | None]:
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if scale_factor is None:
        return per_axis("interpolate", "size", size, len(old)), None
    given = list(scale_factor) if isinstance(scale_factor, Iterable) else [scale_factor] * len(old)
    are_valid = (isinstance(x, numbers.Real) and 0 < x <= MAX_NUMBER for x in given)
    if len(given) != len(old) or not all(are_valid):
        raise ValueError(
            f"interpolate: scale_factor for size {old} must be one positive number up to "
            f"{MAX_NUMBER:,}, or {len(old)} of them, got {scale_factor!r}"
        )
    factors = list(map(float, given))  # a NumPy factor would multiply in its own narrow dtype
    new = tuple(math.floor(n * factor) for n, factor in zip(old, factors, strict=True))
    if min(new) < 1:
        raise ValueError(f"interpolate: scale_factor {scale_factor} shrinks size {old} to {new}")
    return new, tuple(factors)


def pixel_shuffle(x: Operand, upscale_factor: int, *, data_format: str = "NCHW") -> Tensor:
    """Spread channels over pixels: `(N, C * r * r, H, W)` gives `(N, C, H * r, W * r)`.

    `r` is the `upscale_factor`. Shi et al. (2016) enlarge images in this way.
    """
    x = as_tensor(x)
    images = checks.images_of("pixel_shuffle", x.shape, data_format, ranks=[2])
    r = checked_upscale("pixel_shuffle", upscale_factor, images.channels)
    batch, channels, (height, width) = images.batch, images.channels // r**2, images.size
    x = images.to_channels_first(x).reshape(batch, channels, r, r, height, width)
    y = x.transpose(0, 1, 4, 2, 5, 3).reshape(batch, channels, height * r, width * r)
    return images.from_channels_first(y)


def checked_upscale(op: str, factor: int, channels: int) -> int:
    """`factor` as an integer whose square divides `channels`."""
    if channels % checks.positive(op, "upscale_factor", factor) ** 2:
        raise ValueError(
            f"{op}: the square of upscale_factor={factor} must divide {channels} channels"
        )
    return int(factor)


def pixel_unshuffle(x: Operand, downscale_factor: int, *, data_format: str = "NCHW") -> Tensor:
    """The inverse of `pixel_shuffle`: `(N, C, H * r, W * r)` gives `(N, C * r * r, H, W)`.

    `r` is the `downscale_factor`.
    """
    op, x = "pixel_unshuffle", as_tensor(x)
    images = checks.images_of(op, x.shape, data_format, ranks=[2])
    r = checks.positive(op, "downscale_factor", downscale_factor)
    if images.size[0] % r or images.size[1] % r:
        raise ValueError(f"{op}: downscale_factor={r} must divide the size {images.size}")
    batch, channels, (height, width) = images.batch, images.channels, (n // r for n in images.size)
    x = images.to_channels_first(x).reshape(batch, channels, height, r, width, r)
    y = x.transpose(0, 1, 3, 5, 2, 4).reshape(batch, channels * r * r, height, width)
    return images.from_channels_first(y)

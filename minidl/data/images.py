"""Reads one image file, as a viewer shows it, into an array. Needs Pillow."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl._support.extras import require
from minidl.data.files import NOT_DATA, check_size, kind_of, size_limit
from minidl.data.layout import Range, Shape

__all__ = ["read_image"]

# None of these starts another program. Pillow reads AVIF from version 11.3 on.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MODES = {1: "L", 3: "RGB"}
RESIZES = ("stretch", "crop", "pad")
_FAULTS = OSError, ValueError, SyntaxError, TypeError  # what Pillow raises for a damaged file
EXIF_ORIENTATION = 0x0112
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_TURNS |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


class Blob(NamedTuple):
    """An image file that is held in memory."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


File = Path | Blob
Files = Sequence[File]


def read_image(
    path: str | os.PathLike[str] | Blob,
    shape: Shape | None = None,
    *,
    resize: str = "stretch",
    pixel_range: Range | None = None,
    max_bytes: int | None = None,
    interpolation: str = "bilinear",
    crop_fraction: float = 1,
) -> NDArray[np.uint8]:
    """An image as uint8 `(H, W)` if grey, or `(H, W, 3)` in colour.

    `shape` is `(C, H, W)` with C 1 or 3. To fit it, `resize` may "stretch" the image, or keep its
    proportions and "crop" its centre or "pad" it with black. `interpolation` is "bilinear" or
    "bicubic", and a crop keeps `crop_fraction` of each side. In an image of more than 8 bits, the
    `pixel_range` becomes 0 to 255. EXIF rotation is applied. What is transparent becomes white, or
    black under light-only ink.
    """
    if shape is not None and (len(shape) != 3 or shape[0] not in MODES or min(shape) < 1):
        raise ValueError(f"images are read as (1, H, W) or (3, H, W), got the shape {shape}")
    if resize not in RESIZES:
        raise ValueError(f"resize is one of {', '.join(RESIZES)}, got {resize!r}")
    if interpolation not in ("bilinear", "bicubic"):
        raise ValueError(f"interpolation is bilinear or bicubic, got {interpolation!r}")
    if not 0 < crop_fraction <= 1:
        raise ValueError(f"crop_fraction must lie in (0, 1], got {crop_fraction!r}")
    # A JPEG decodes much faster at a fraction of its size.
    least_side = 2 * max(shape[1:]) if shape and resize != "stretch" else None
    file = path if isinstance(path, Blob) else Path(path)
    image = open_upright(file, size_limit(max_bytes), pixel_range, least_side)
    if image.mode.endswith("A"):
        ink = visible_grey(image)
        image = flatten(image, 0 if ink.size and ink.min() > 200 else 255)
    if shape is not None:
        image = fitted(image.convert(MODES[shape[0]]), shape, resize, interpolation, crop_fraction)
    return np.array(image)


def fitted(image: Any, shape: Shape, resize: str, interpolation: str, crop_fraction: float) -> Any:
    """A Pillow image at the height and width of `shape`."""
    size, resampling = (shape[2], shape[1]), pillow().Resampling[interpolation.upper()]
    if resize == "crop":
        return pillow("ImageOps").fit(image, size, resampling, bleed=(1 - crop_fraction) / 2)
    if resize == "stretch":
        return image.resize(size, resampling)
    factor = min(size[0] / image.width, size[1] / image.height)
    inner = image.resize([max(round(side * factor), 1) for side in image.size], resampling)
    left, top = (inner.width - size[0]) // 2, (inner.height - size[1]) // 2
    return inner.crop((left, top, left + size[0], top + size[1]))  # with zeros beyond the edges


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "plot", "Reading image files")


def peek(file: File, limit: int) -> tuple[Shape, Range | None]:
    """The `(C, H, W)` of the upright image, and if it has more than 8 bits its extreme values."""
    with opened(file, limit) as image:
        width, height = image.size
        if image.format != "TIFF" and image.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width  # a quarter turn; Pillow's TIFF reader has made it
        extremes = _extremes(np.asarray(image)) if _is_deep(image) else None
        return (1 if _is_grey(image) else 3, height, width), extremes


def _extremes(values: NDArray[Any]) -> Range:
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    return low, high if values.dtype.kind == "f" else max(high, 255)


def usual_range(low: float, high: float) -> Range:
    """Black and white for deep pixels with these extremes, of which a few may overshoot."""
    whites = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16)]
    white = next((x for x in whites if high <= (1.1 * x if x <= 255 else x)), math.ceil(high))
    return 0 if low > -0.1 * white else math.floor(low), white


def open_upright(
    file: File, limit: int, pixel_range: Range | None = None, least_side: int | None = None
) -> Any:
    """The upright Pillow image, in one of the 8-bit modes L, LA, RGB and RGBA."""
    with opened(file, limit) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        image = upright(image)
        if _is_deep(image):  # convert() would clip these, not scale them
            values = np.asarray(image)
            black, white = pixel_range or usual_range(*_extremes(values))
            levels = np.nan_to_num((values - np.float64(black)) / (white - black) * 255)
            image = pillow().fromarray(np.rint(levels).clip(0, 255).astype("u1"))
        mode = "L" if _is_grey(image) else "RGB"
        return image.convert(mode + "A" if image.has_transparency_data else mode)


def upright(image: Any) -> Any:
    """Pillow's `exif_transpose` also writes the tags again, and fails on a sloppy one."""
    image.load()
    turn = _TURNS.get(image.getexif().get(EXIF_ORIENTATION))
    return image.transpose(pillow().Transpose[turn]) if turn else image


def visible_grey(image: Any) -> NDArray[np.uint8]:
    """The grey levels of the more opaque pixels of an LA or RGBA image, as a flat array."""
    grey, alpha = (np.asarray(band) for band in image.convert("LA").split())
    return np.extract(alpha > alpha.max() // 2, grey)


def flatten(image: Any, level: int) -> Any:
    """An LA or RGBA image, laid on a backdrop of that grey level."""
    mode = image.mode.removesuffix("A")
    backdrop = pillow().new("L", image.size, level).convert(mode)
    backdrop.paste(image.convert(mode), mask=image.getchannel("A"))
    return backdrop


def _is_deep(image: Any) -> bool:
    """Whether it has more than 8 bits a pixel."""
    return bool(image.mode.startswith(("I", "F")))


def _is_grey(image: Any) -> bool:
    return image.mode in ("1", "L", "LA") or _is_deep(image)


@contextmanager
def opened(file: File, limit: int) -> Iterator[Any]:
    """A Pillow image that is not decoded yet. Any fault in decoding it names the file."""
    library = pillow()
    library.init()
    formats = [name for name in FORMATS if name in library.OPEN]
    with io.BytesIO(file.content) if isinstance(file, Blob) else file.open("rb") as stream:
        try:
            image = library.open(stream, formats=formats)
            check_size("its pixels", 4 * image.width * image.height, limit)
            yield image
        except library.UnidentifiedImageError:
            kind = kind_of(file, by_name=False) if isinstance(file, Path) else ""
            cause = NOT_DATA.get(kind, f"is damaged, or is not an image ({', '.join(formats)})")
            raise ValueError(f"{file}: {cause}") from None
        except (*_FAULTS, library.DecompressionBombError) as error:
            raise ValueError(f"{file}: cannot read the image: {error}") from error

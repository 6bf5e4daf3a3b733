"""Reads one image file, as a viewer shows it, into an array. Needs Pillow."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.parts import Shape
from minidl.data.streams import check_size, size_limit
from minidl.extras import require

__all__ = ["read_image"]

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none starts another program
MODES = {1: "L", 3: "RGB"}
EXIF_ORIENTATION = 0x0112


def read_image(
    path: str | os.PathLike[str], shape: Shape | None = None, *, max_bytes: int | None = None
) -> NDArray[np.uint8]:
    """An image as uint8 `(H, W)` if grey, or `(H, W, 3)` in colour.

    `shape` is `(C, H, W)` with C 1 or 3: the image is converted and stretched to fit it.
    EXIF rotation is applied. What is transparent becomes white, or black under light-only ink.
    """
    if shape is not None and (len(shape) != 3 or shape[0] not in MODES or min(shape) < 1):
        raise ValueError(f"images are read as (1, H, W) or (3, H, W), got the shape {shape}")
    picture = open_picture(Path(path), size_limit(max_bytes))
    if picture.mode.endswith("A"):
        ink = visible_grey(picture)
        picture = flatten(picture, 0 if ink.size and ink.min() > 200 else 255)
    if shape is not None:
        channels, height, width = shape
        picture = picture.convert(MODES[channels])
        picture = picture.resize((width, height), pillow().Resampling.BILINEAR)
    return np.array(picture)


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "plot", "Reading image files")


def peek_shape(path: Path, limit: int) -> Shape:
    """The `(C, H, W)` of the upright image, from its header."""
    with _opened(path, limit) as picture:
        width, height = picture.size
        if picture.format != "TIFF" and picture.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width  # a quarter turn; Pillow's TIFF reader has made it
        return (1 if _is_grey(picture) else 3), height, width


def open_picture(path: Path, limit: int) -> Any:
    """The upright Pillow image, in one of the 8-bit modes L, LA, RGB and RGBA."""
    exif_transpose = pillow("ImageOps").exif_transpose
    with _opened(path, limit) as stored:
        picture = exif_transpose(stored)
        if picture.mode.startswith(("I", "F")):  # convert() would clip these, not scale them
            values = np.asarray(picture)
            white = 65535 if picture.mode != "F" else 1 if values.max() <= 1 else 255
            picture = pillow().fromarray(np.rint(values / white * 255).clip(0, 255).astype("u1"))
        mode = "L" if _is_grey(picture) else "RGB"
        return picture.convert(mode + "A" if picture.has_transparency_data else mode)


def visible_grey(picture: Any) -> NDArray[np.uint8]:
    """The grey levels of the more opaque pixels of an LA or RGBA image, as a flat array."""
    grey, alpha = (np.asarray(band) for band in picture.convert("LA").split())
    return np.extract(alpha > alpha.max() // 2, grey)


def flatten(picture: Any, level: int) -> Any:
    """An LA or RGBA image, laid on a backdrop of that grey level."""
    mode = picture.mode.removesuffix("A")
    backdrop = pillow().new("L", picture.size, level).convert(mode)
    backdrop.paste(picture.convert(mode), mask=picture.getchannel("A"))
    return backdrop


def _is_grey(picture: Any) -> bool:
    return picture.mode in ("1", "L", "LA", "F") or bool(picture.mode.startswith("I"))


@contextmanager
def _opened(path: Path, limit: int) -> Iterator[Any]:
    """A Pillow image that is not decoded yet. Any fault in decoding it names the file."""
    image_module = pillow()
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", image_module.DecompressionBombWarning)  # checked below
        try:
            picture = image_module.open(file, formats=FORMATS)
            check_size("its pixels", 4 * picture.width * picture.height, limit)
            yield picture
        except image_module.UnidentifiedImageError:
            raise ValueError(
                f"{path}: is damaged, or is not an image ({', '.join(FORMATS)})"
            ) from None
        except (OSError, ValueError, SyntaxError, image_module.DecompressionBombError) as error:
            raise ValueError(f"{path}: cannot read the image: {error}") from error

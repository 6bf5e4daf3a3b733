"""Brings a data set's image files to one size and one scale, in memory or lazily."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.dataset import LazyArray, read_ahead
from minidl.data.digits import read_digit
from minidl.data.files import check_size
from minidl.data.images import File, Files, peek, read_image, usual_range
from minidl.data.layout import Listing, Options, Parts, Samples, Shape

MAX_SIDE = 256  # larger photographs are shrunk, unless a shape is asked for
BLOCK = 16  # images that a thread decodes at a time


def read_parts(
    listing: Listing, options: Options, files: Mapping[str, list[Path]], labels: Mapping[str, Any]
) -> Parts:
    """Each part's image `files`, read and named, with its `labels`."""
    return {
        part: Samples(listing.root, x, labels.get(part), files=[*map(listing.name, files[part])])
        for part, x in read_images(listing.root, files, options).items()
    }


def read_images(root: Path, parts: Mapping[str, Files], options: Options) -> dict[str, Any]:
    """Each part's images `(N, H, W, C)`. The shape, resizing and range go into `options`."""
    files = [file for each in parts.values() for file in each]
    chooses_shape = options.shape is None
    channels, height, width = _choose_shape(files, options)
    size = len(files) * channels * height * width
    origin = f"{root} ({len(files):,} images of {height}x{width})"
    check_size(origin, size // len(files) if options.may_be_lazy else size, options.limit)

    read = functools.partial(read_fitted, options=options)
    shape = height, width, channels
    lazy = {part: LazyArray(each, read, shape, np.uint8) for part, each in parts.items()}
    if size > options.limit:
        reason = f"the images would take {size:,} bytes"
        options.notes.append(f"{reason}, so each batch is read when it is needed")
        return lazy
    arrays = {part: read_all(images) for part, images in lazy.items()}
    # Drawing programs save grey images as RGB.
    if chooses_shape and all((x == x[..., :1]).all() for each in arrays.values() for x in each):
        options.shape = 1, height, width
        return {part: images[..., :1] for part, images in arrays.items()}
    return arrays


def read_fitted(file: File, options: Options) -> NDArray[np.uint8]:
    """One image, by options that leave nothing open."""
    assert options.shape and options.resize
    if options.resize == "digit" and isinstance(file, Path):
        return read_digit(file, options.shape[1:])
    return read_image(
        file,
        options.shape,
        resize="stretch" if options.resize == "digit" else options.resize,
        pixel_range=options.pixel_range,
        max_bytes=options.limit,
        interpolation=options.interpolation or "bilinear",
        crop_fraction=options.crop_fraction or 1,
    )


def read_all(lazy: LazyArray) -> Any:
    """The whole array, decoded by two threads, with a progress bar."""
    from tqdm import tqdm

    array = np.empty(lazy.shape, lazy.dtype)
    blocks = [slice(start, start + BLOCK) for start in range(0, len(lazy), BLOCK)]
    with tqdm(None, "reading images", len(lazy), leave=False, delay=1, disable=None) as bar:
        for rows, images in zip(blocks, read_ahead(lazy.__getitem__, blocks), strict=True):
            array[rows] = images
            bar.update(len(images))
    return array


def _choose_shape(files: Files, options: Options) -> Shape:
    shapes, extremes = zip(*[peek(file, options.limit) for file in files], strict=True)
    if (deep := [pair for pair in extremes if pair]) and options.pixel_range is None:
        options.pixel_range = usual_range(min(deep)[0], max(high for _, high in deep))
    if deep and options.pixel_range:
        black, white = options.pixel_range
        scale = f"{black} is black and {white} white"
        options.notes.append(f"in {len(deep):,} images of over 8 bits, {scale}")

    sizes = Counter(shape[1:] for shape in shapes)
    [((height, width), count)] = sizes.most_common(1)
    if options.shape is None:
        if 2 * count <= len(files):  # no size is the rule, so keep each image's proportions
            side = float(np.median([math.sqrt(h * w) for _, h, w in shapes]))
            stretch = math.sqrt(np.median([w / h for _, h, w in shapes]))
            height, width, options.resize = side / stretch, side * stretch, options.resize or "crop"
        shrink = min(MAX_SIDE / max(height, width), 1)
        height, width = (max(round(length * shrink), 1) for length in (height, width))
        options.shape = max(shape[0] for shape in shapes), height, width
    options.resize = resize = options.resize or "stretch"
    if others := len(files) - sizes[options.shape[1:]]:
        options.notes.append(f"{others:,} images had another size, and are fitted by {resize}")
    return options.shape

"""The layout in which each image has a mask, which gives the class of each of its pixels."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data import layout
from minidl.data.dataset import LazyArray
from minidl.data.image_sets import read_all, read_parts
from minidl.data.images import File, Files, fitted, opened, peek, pillow, upright
from minidl.data.layout import Candidate, Listing, Options, Parts, first_few, grouped, part_of

MASK_WORDS = "masks?|labels?|annotations?|gt|seg|segmentations?|trimaps?|annot"
MASK_WORDS += "|segmentationclass|gtfine|gtcoarse|groundtruths?"
IMAGE_WORDS = "images?|imgs?|photos?|inputs?|frames?|jpegimages|leftimg8bit"
# VOC and Cityscapes have these masks too, beside those of the classes
OTHER_MASKS = r"SegmentationObject/|_gt[A-Z]\w+_(color|instanceIds|labelTrainIds)\."
VOID, MOST_COLOURS = 255, 256  # among small class numbers, 255 marks the pixels to ignore


def find(listing: Listing, options: Options) -> Candidate | None:
    """`images/1.jpg` with `masks/1.png`, or `1.jpg` with `1_mask.png`."""
    others = {path for path in listing["image"] if re.search(OTHER_MASKS, listing.name(path))}
    keys = {x: _key(listing.folders(x), x.stem) for x in listing["image"] if x not in others}
    masks = {key: path for path, (key, is_mask) in keys.items() if is_mask}
    images = grouped([path for path in keys if not keys[path][1]], lambda path: keys[path][0])
    pairs = {each[0]: masks[key] for key, each in images.items() if key in masks and len(each) == 1}
    folders = {name.lower() for path in keys for name in listing.folders(path)}
    is_named = "masks" in folders and any(re.fullmatch(IMAGE_WORDS, name) for name in folders)
    if not (is_named or 2 * len(pairs) > len(masks)):
        return None

    files = grouped(pairs, lambda path: keys[path][0][0])
    mask_files = {part: [pairs[path] for path in each] for part, each in files.items()}
    test = [path for key, each in images.items() for path in each if key[0] == "test"]
    if test and "test" not in files:  # which has no masks
        files["test"] = test

    def read() -> Parts:
        if not pairs:
            examples = listing.names(list(masks.values()), 2)
            raise ValueError(f"{listing.root}: no mask is named like an image: {examples}")
        parts = read_parts(listing, options, files, {})
        labels = read_masks(mask_files, files, options)
        return {part: x._replace(labels=labels.get(part)) for part, x in parts.items()}

    used = [*(path for each in files.values() for path in each), *pairs.values(), *others]
    origin = listing.names(list(pairs.values()), 2)
    return Candidate(f"{len(pairs):,} images with masks", used, read, labels_from=origin)


def _key(folders: Sequence[str], stem: str) -> tuple[tuple[str, ...], bool]:
    """What an image and its mask have in common, their part first, and whether this is the mask."""
    stem, suffixes = re.subn(rf"(?i)[-_. ]({MASK_WORDS})(_labelIds)?$", "", stem)
    key, is_mask = [], bool(suffixes)
    for folder in folders:
        words = [word for word in layout.words_of(folder) if not part_of(word)]
        is_mask |= bool(re.fullmatch(MASK_WORDS, "".join(words)))
        if not re.fullmatch(f"{MASK_WORDS}|{IMAGE_WORDS}", "".join(words)):
            key += words
    return (part_of(*folders) or "train", *key, stem.removesuffix("_leftImg8bit")), is_mask


def read_masks(
    masks: Mapping[str, Files], images: Mapping[str, Files], options: Options
) -> dict[str, Any]:
    """Each part's labels `(N, H, W)`, resized as its images were, but never blended."""
    found: set[int] = set()
    for part, files in masks.items():
        for mask, image in zip(files, images[part], strict=True):
            codes, (_, height, width) = _codes(mask, options.limit), peek(image, options.limit)[0]
            if abs(codes.shape[1] / codes.shape[0] * height / width - 1) > 0.05:
                raise ValueError(f"{mask}: is {codes.shape}, but its image is {height, width}")
            found.update(np.unique(codes).tolist())
            if len(found) > MOST_COLOURS:
                raise ValueError(f"{mask}: has too many colours for a mask. Save masks as PNG")
    assert options.shape
    values = sorted(found)
    # Grey levels such as 0 and 255, and colours, stand for classes. Small numbers are classes.
    are_numbers = 0 < max([x for x in values if x != VOID], default=0) < 60 + 2 * len(values)
    labels = values if are_numbers else list(range(len(values)))
    if labels != values:
        shown = [x if x < 2**24 else f"#{x - 2**24:06x}" for x in values]
        options.notes.append(f"the masks' values {first_few(shown, 8)} are the classes from 0 on")
    read = functools.partial(_read_mask, values=values, labels=labels, options=options)
    lazy = {part: LazyArray(x, read, options.shape[1:], np.int64) for part, x in masks.items()}
    size = 8 * sum(int(np.prod(each.shape)) for each in lazy.values())
    is_lazy = size > options.limit and options.may_be_lazy
    return {part: each if is_lazy else read_all(each) for part, each in lazy.items()}


def _read_mask(file: File, values: list[int], labels: list[int], options: Options) -> NDArray[Any]:
    assert options.shape and options.resize
    classes = np.array(labels, np.int32)[np.searchsorted(values, _codes(file, options.limit))]
    mask, fraction = pillow().fromarray(classes), options.crop_fraction or 1
    return np.asarray(fitted(mask, options.shape, options.resize, "nearest", fraction))


def _codes(file: File, limit: int) -> NDArray[Any]:
    """Each pixel's palette index or grey level, or else its colour plus `2**24`."""
    with opened(file, limit) as image:
        is_lossy, image = image.format == "JPEG", upright(image)
        if is_lossy or image.mode == "1":
            grey = np.asarray(image.convert("L"))
            if np.mean((grey > 64) & (grey < 192)) > 0.02:
                raise ValueError("a JPEG blurs labels, so such a mask must be black and white")
            return np.where(grey > 127, 255, 0)
        if len(image.getbands()) == 1:
            return np.asarray(image).astype(np.int64)
        rgb = np.asarray(image.convert("RGB")).astype(np.int64)
    is_grey = (rgb == rgb[..., :1]).all(axis=2)
    return np.where(is_grey, rgb[..., 0], rgb @ [2**16, 2**8, 1] + 2**24)

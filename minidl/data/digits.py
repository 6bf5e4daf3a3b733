"""Turns a drawing or a photograph of one digit into what MNIST would have made of it."""

import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from minidl.data.catalog import DIGITS
from minidl.data.dataset import Dataset
from minidl.data.files import size_limit
from minidl.data.images import flatten, open_upright, pillow, visible_grey

__all__ = ["looks_like_digits", "read_digit"]

BOX = 20 / 28  # MNIST fits each digit into a box of 20 pixels, on a field of 28
STROKE = 0.1  # of the box. MNIST's are a little wider, but that would close loops
STROKE_SIDE = 100  # the size at which strokes are widened
WORKING_SIDE = 256  # larger images are shrunk to this
PATCH_SIDE = 50  # on a grid this coarse, ink in neighbouring cells is one patch
MIN_CONTRAST = 10  # grey levels between ink and paper

Plane = NDArray[Any]  # (H, W)


def read_digit(path: str | os.PathLike[str], size: tuple[int, int] = (28, 28)) -> NDArray[np.uint8]:
    """The digit in an image file as uint8 `size`: light on black, cropped and centred like MNIST's.

    The ink may be darker or lighter than the paper. A blank image is a ValueError.
    """
    grey = _read_grey(Path(path))
    ink = _find_ink(grey)
    if not ink.any():
        raise ValueError(f"{path}: found no digit, the image looks blank")
    if max(grey.shape) > WORKING_SIDE:  # look again, closer, at where the ink was
        closer = _find_ink(grey[_surroundings(ink, grey.shape[0] / ink.shape[0])])
        ink = closer if closer.any() else ink
    return _centred(_thickened(ink[_bounds(ink)]), size)


def looks_like_digits(dataset: Dataset) -> bool:
    """Whether these are ten classes of digits, framed as `read_digit` frames them."""
    if dataset.images.dtype != np.uint8 or dataset.input_shape[0] != 1 or dataset.labels is None:
        return False
    if dataset.labels.dtype.kind != "i" or dataset.num_classes != 10:
        return False
    if dataset.class_names not in (None, DIGITS):
        return False
    images = dataset.images[:500]
    planes = [image.reshape(images.shape[1:3]) for image in images if image.max() > 127]
    if not planes:
        return False
    size = np.array(images.shape[1:3])
    extent = np.median([max(plane[_bounds(plane > 63)].shape / size) for plane in planes])
    drift = np.median([max(abs(_centre_of_mass(plane) / size - 0.5)) for plane in planes])
    return bool(abs(extent - BOX) < 0.08 and drift < 0.05)


def _read_grey(path: Path) -> Plane:
    """Grey levels around 0, so that the negative of an image is exactly `-grey`."""
    image = open_upright(path, size_limit())
    if image.mode.endswith("A"):
        visible = visible_grey(image)
        if visible.size and np.ptp(visible) > 127:  # ink on opaque paper: extend the paper
            image = flatten(image, int(np.median(visible)))
        else:  # ink alone
            image = flatten(image, 0 if visible.size and visible.mean() > 127.5 else 255)
    channels = np.atleast_3d(image)
    grey: Plane = channels.sum(axis=2, dtype=np.float32) - 127.5 * channels.shape[2]
    grey /= channels.shape[2]
    return grey


def _find_ink(grey: Plane) -> Plane:
    """How much ink covers each pixel, from 0 to 1, at no more than the working size."""
    if max(grey.shape) > WORKING_SIDE:
        grey = _scaled(grey, WORKING_SIDE / max(grey.shape))
    ink = _ink_on_canvas(grey)
    grain = 0.0  # the noise of paper and camera
    if ink is None:
        ink = _ink_in_photograph(grey)
        grain = np.median(np.abs(np.diff(grey.ravel())))
    if ink.max() < max(MIN_CONTRAST, 7 * grain):
        return np.zeros_like(ink)
    faint = max(0.2 * ink.max(), 4 * grain)
    full = np.quantile(ink[ink > faint], 0.7)
    return _without_specks(np.where(ink > faint, np.minimum(ink / full, 1), 0))


def _ink_on_canvas(grey: Plane) -> Plane | None:
    """The contrast with a canvas of one even tone, or None if there is no such canvas."""
    if np.ptp(grey) < MIN_CONTRAST:
        return np.zeros_like(grey)
    on_black, on_white = grey - grey.min(), grey.max() - grey
    black, white = (np.mean(np.concatenate(_edges(ink)) < 3) for ink in (on_black, on_white))
    if black == white:
        return None
    ink: Plane = on_black if black > white else on_white
    has_margin = max(black, white) > 0.9
    is_tight_crop = all(edge.max() > 0.2 * ink.max() for edge in _edges(ink))
    if has_margin or (is_tight_crop and np.mean(ink < 3) > 0.15):
        return ink
    has_only_strokes = np.mean(ink < 3) > 0.5 and _broad_parts(ink).max() < 0.2 * ink.max()
    return ink if has_only_strokes else None


def _ink_in_photograph(grey: Plane) -> Plane:
    """The contrast with paper that is unevenly lit."""
    relief = grey - _lighting(grey)

    # Strokes stand out from their surroundings on one side. The edge of a shadow does on both.
    blurred = _resized(_scaled(relief, 4 / max(grey.shape)), grey.shape)
    ink: Plane = relief * np.sign(np.sum((relief - blurred) ** 3))

    # Shadows and table edges reach the border. So may a stroke, but that is narrow, and hangs
    # together with ink that is enclosed by paper, if there is any.
    outside = _reaching_border(ink)
    enclosed, narrow = ink - outside, ink - np.minimum(outside, _broad_parts(ink))
    narrow -= np.median(narrow)  # the paper's grain
    if enclosed.max() < 0.25 * narrow.max():
        return np.asarray(narrow if narrow.max() > 0.4 * ink.max() else ink)
    patches = _patches(narrow > 0.35 * narrow.max())
    is_digit = np.isin(patches, patches[(enclosed > 0.6 * enclosed.max()) & (patches > 0)])
    return np.where(_dilated(is_digit, 1), narrow, enclosed)


def _broad_parts(plane: Plane) -> Plane:
    """What is left without all that is narrower than a third of the image."""
    radius = max(plane.shape) // 6 + 1
    return _dilated(-_dilated(-plane, radius), radius)


def _lighting(grey: Plane) -> Plane:
    """The paper's brightness: a quadratic surface, fitted to the pixels that lie closest to it."""
    y, x = (axis.ravel() / max(grey.shape) for axis in np.indices(grey.shape))
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)
    values = grey.ravel()
    surface = np.median(np.concatenate(_edges(grey)))
    for _ in range(5):
        distance = np.abs(values - surface)
        paper = distance <= np.quantile(distance, 0.4) + 1
        some = np.flatnonzero(paper)[:: len(values) // 4000 + 1]
        surface = terms @ np.linalg.lstsq(terms[some], values[some])[0]
    return cast(Plane, np.clip(surface, values.min(), values.max()).reshape(grey.shape))


def _reaching_border(relief: Plane) -> Plane:
    """For each pixel, the highest level at which a path from the border gets to it."""
    level = relief.copy()
    level[1:-1, 1:-1] = relief.min()
    for turn in range(12):  # sweep in from each side, three times round
        rows, ceilings = np.rot90(level, turn), np.rot90(relief, turn)
        for i in range(1, len(rows)):
            rows[i] = np.maximum(rows[i], np.minimum(rows[i - 1], ceilings[i]))
    return level


def _without_specks(ink: Plane) -> Plane:
    """Drop the patches of ink that are much lighter than the heaviest one."""
    patches = _patches(ink > 0)
    weights = np.bincount(patches.ravel(), ink.ravel())
    return np.where(weights[patches] >= 0.1 * weights.max(), ink, 0)


def _patches(is_ink: Plane) -> Plane:
    """A number for each patch, across small gaps too, and 0 where there is no ink."""
    cell = max(is_ink.shape) // PATCH_SIDE + 1
    rows, columns = np.indices(is_ink.shape) // cell
    coarse = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    coarse[rows[is_ink], columns[is_ink]] = True
    numbers = np.arange(1, coarse.size + 1).reshape(coarse.shape) * coarse
    while not np.array_equal(spread := _dilated(numbers, 1) * coarse, numbers):
        numbers = np.append(0, spread)[spread]  # each number is a cell's, which may know a larger
    return np.asarray(numbers[rows, columns] * is_ink)


def _thickened(ink: Plane) -> Plane:
    """A cropped digit, with strokes that will show at MNIST's size, and with its gaps open."""
    small = np.pad(_scaled(ink, STROKE_SIDE / max(ink.shape)), 1)
    outline = np.hypot(*np.gradient(small)).sum()
    stroke = 2 * small.sum() / outline  # a stroke's area is its width times half its outline
    if stroke > 0.7 * STROKE * STROKE_SIDE:
        return ink
    # A narrow digit has little room between its strokes, unless it is a single one.
    room = 1 if outline < 3 * STROKE_SIDE else min(1.3 * min(ink.shape) / max(ink.shape), 1)
    radius = max(round((room * STROKE * STROKE_SIDE - stroke) / 2), 0)
    small = np.pad((small / np.quantile(small[small > 0], 0.7)).clip(0, 1), radius)
    for step in range(radius):  # crosses and squares in turn make a round pen
        shifts = [np.roll(small, shift, axis) for shift in (-1, 1) for axis in (0, 1)]
        small = _dilated(small, 1) if step % 2 else np.max([small, *shifts], axis=0)
    return small[_bounds(small)]


def _centred(ink: Plane, size: tuple[int, int]) -> NDArray[np.uint8]:
    """The digit in its box, with its centre of mass where MNIST has it."""
    digit = _scaled(ink, BOX * min(size[0] / ink.shape[0], size[1] / ink.shape[1]))
    room = np.subtract(size, digit.shape)
    before = np.rint(np.divide(size, 2) - _centre_of_mass(digit)).astype(int).clip(0, room)
    field = np.pad(digit, np.stack([before, room - before], axis=1))
    return cast(NDArray[np.uint8], np.rint(field * (255 / field.max())).astype(np.uint8))


def _bounds(ink: Plane) -> tuple[slice, ...]:
    return tuple(slice(axis.min(), axis.max() + 1) for axis in np.nonzero(ink))


def _surroundings(ink: Plane, zoom: float) -> tuple[slice, ...]:
    """The bounds of the ink with some paper around, in an image `zoom` times as large."""
    bounds = _bounds(ink)
    margin = 0.3 * max(ink[bounds].shape) + 2
    return tuple(
        slice(max(int((axis.start - margin) * zoom), 0), int((axis.stop + margin) * zoom) + 1)
        for axis in bounds
    )


def _centre_of_mass(ink: Plane) -> NDArray[Any]:
    return np.array([np.average(axis, weights=ink) for axis in np.indices(ink.shape)])


def _edges(plane: Plane) -> list[Plane]:
    return [plane[0], plane[-1], plane[:, 0], plane[:, -1]]


def _scaled(plane: Plane, factor: float) -> Plane:
    return _resized(plane, tuple(max(round(side * factor), 1) for side in plane.shape))


def _resized(plane: Plane, shape: tuple[int, ...]) -> Plane:
    """Averages when it shrinks, and interpolates when it enlarges."""
    filters = pillow().Resampling
    method = filters.HAMMING if max(shape) < max(plane.shape) else filters.BILINEAR
    return np.array(pillow().fromarray(np.asarray(plane, np.float32)).resize(shape[::-1], method))


def _dilated(plane: Plane, radius: int) -> Plane:
    """The largest value within `radius` rows and columns of each pixel."""
    for _ in range(2):
        plane, reach = plane.T.copy(), 0
        while step := min(reach + 1, radius - reach):  # the reach doubles in each round
            before = plane.copy()
            np.maximum(plane[step:], before[:-step], out=plane[step:])
            np.maximum(plane[:-step], before[step:], out=plane[:-step])
            reach += step
    return plane

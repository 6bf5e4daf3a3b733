"""Turns a drawing or a photograph of one digit into what MNIST would have made of it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.catalog import DIGITS
from minidl.data.dataset import Dataset
from minidl.data.images import flatten, open_picture, visible_grey
from minidl.data.ink import WORKING_SIDE, Plane, dilated, find_ink, scaled
from minidl.data.streams import size_limit

__all__ = ["looks_like_digits", "read_digit"]

BOX = 20 / 28  # MNIST fits each digit into a box of 20 pixels, on a field of 28
STROKE = 0.1  # of the box. MNIST's are a little wider, but that would close loops
STROKE_SIDE = 100  # the size at which strokes are widened


def read_digit(path: str | os.PathLike[str], size: tuple[int, int] = (28, 28)) -> NDArray[np.uint8]:
    """The digit in an image file as uint8 `size`: light on black, cropped and centred like MNIST's.

    The ink may be darker or lighter than the paper. A blank image is a ValueError.
    """
    grey = _read_grey(Path(path))
    ink = find_ink(grey)
    if not ink.any():
        raise ValueError(f"{path}: found no digit, the image looks blank")
    if max(grey.shape) > WORKING_SIDE:  # look again, closer, at where the ink was
        closer = find_ink(grey[_surroundings(ink, grey.shape[0] / ink.shape[0])])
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
    """Grey levels around 0, so that the negative of a picture is exactly `-grey`."""
    picture = open_picture(path, size_limit())
    if picture.mode.endswith("A"):
        visible = visible_grey(picture)
        if visible.size and np.ptp(visible) > 127:  # ink on opaque paper: extend the paper
            picture = flatten(picture, int(np.median(visible)))
        else:  # ink alone
            picture = flatten(picture, 0 if visible.size and visible.mean() > 127.5 else 255)
    channels = np.atleast_3d(picture)
    grey: Plane = channels.sum(axis=2, dtype=np.float32) - 127.5 * channels.shape[2]
    grey /= channels.shape[2]
    return grey


def _thickened(ink: Plane) -> Plane:
    """A cropped digit, with strokes that will show at MNIST's size, and with its gaps open."""
    small = np.pad(scaled(ink, STROKE_SIDE / max(ink.shape)), 1)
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
        small = dilated(small, 1) if step % 2 else np.max([small, *shifts], axis=0)
    return small[_bounds(small)]


def _centred(ink: Plane, size: tuple[int, int]) -> NDArray[np.uint8]:
    """The digit in its box, with its centre of mass where MNIST has it."""
    digit = scaled(ink, BOX * min(size[0] / ink.shape[0], size[1] / ink.shape[1]))
    room = np.subtract(size, digit.shape)
    before = np.rint(np.divide(size, 2) - _centre_of_mass(digit)).astype(int).clip(0, room)
    field = np.pad(digit, np.stack([before, room - before], axis=1))
    pixels: NDArray[np.uint8] = np.rint(field * (255 / field.max())).astype(np.uint8)
    return pixels


def _bounds(ink: Plane) -> tuple[slice, ...]:
    return tuple(slice(axis.min(), axis.max() + 1) for axis in np.nonzero(ink))


def _surroundings(ink: Plane, zoom: float) -> tuple[slice, ...]:
    """The bounds of the ink with some paper around, in a picture `zoom` times as large."""
    bounds = _bounds(ink)
    margin = 0.3 * max(ink[bounds].shape) + 2
    return tuple(
        slice(max(int((axis.start - margin) * zoom), 0), int((axis.stop + margin) * zoom) + 1)
        for axis in bounds
    )


def _centre_of_mass(ink: Plane) -> NDArray[Any]:
    return np.array([np.average(axis, weights=ink) for axis in np.indices(ink.shape)])

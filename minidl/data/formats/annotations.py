"""Finds what is said about images beside them, so that no layout passes over it in silence."""

import re
from pathlib import Path

import numpy as np

from minidl.data.files import read_head, read_unpacked
from minidl.data.images import open_upright, pillow
from minidl.data.layout import Classes, Listing, Options, grouped

SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml"}  # of files that may list images
HEAD_BYTES = 1 << 18  # reaches past the header row of a wide table
BOX_WORDS = rb'(?i)bndbox|bbox|x_?min|"rectangle"'  # as VOC, COCO, Roboflow and LabelMe have them
ROW_OF_NUMBERS = rb'(?:[,;|\t ]{1,4}"?-?\d[\d.eE+-]{0,30}"?){4}'  # as YOLO and KITTI write a box


def sidecars(listing: Listing) -> list[Path]:
    """The files that are each named after an image, such as `labels/a.txt` after `images/a.jpg`."""
    images = {*listing["image"], *listing["foreign"]}
    others = [path for path in listing.files if path not in images]
    subjects = set(map(_subject, images if 10 * len(others) >= len(images) else []))
    files = [path for path in others if _subject(path) in subjects]
    return files if 10 * len(files) >= len(images) else []  # a few are so by chance


def _subject(path: Path) -> str:
    """The name without its suffixes: `bonn_01_gtFine.json` and `bonn_01.jpg.xml` give `bonn_01`."""
    return re.sub(r"(?i)(?<=\d)[-_.][a-z]\D*$|\.(jpe?g|png)$", "", path.stem)


def lists(listing: Listing) -> list[Path]:
    """The text files that name images, but for a competition's sample submission."""
    names = {x for path in listing["image"] for x in (path.name, path.stem) if len(x) > 3}
    files = []
    for path in [path for path in listing["text"] if path.suffix.lower() in SUFFIXES]:
        words = re.split(r"[\s,;|\"'<>/\\]+", head_of(path).decode(errors="ignore"))
        if len(names.intersection(words)) > 1 and "submission" not in path.name.lower():
            files.append(path)
    return files


def head_of(path: Path) -> bytes:
    """The start of a text file. Without its zeros, UTF-16 reads as ASCII does."""
    return read_head(path, HEAD_BYTES).replace(b"\0", b"")


def refuse_boxes(listing: Listing, options: Options) -> None:
    """For images that have no classes: if they have boxes, say so."""
    per_image = sidecars(listing)
    for path in [*per_image[:: len(per_image) // 50 + 1], *lists(listing)[:50]]:
        pattern = ROW_OF_NUMBERS if path.suffix == ".txt" and path in per_image else BOX_WORDS
        if not options.layout and re.search(pattern, read_unpacked(path, options.limit)):
            fault = "holds boxes or outlines, for object detection, which minidl does not do"
            raise ValueError(f"{path}: {fault}")


def paired_images(classes: Classes, limit: int) -> list[Path]:
    """Two images of one name in two classes, if most pair up so and are not just numbered alike."""
    groups = grouped(classes, _subject)
    groups = {name: x for name, x in groups.items() if classes[x[0]] != classes[x[-1]]}
    if 2 * sum(map(len, groups.values())) <= len(classes):
        return []
    pairs = [[paths[0], paths[-1]] for paths in groups.values()][:8]
    are_named = 2 * len({re.sub(r"\d", "", name) for name in groups}) > len(groups) > 3

    images = (open_upright(path, limit).convert("L") for pair in pairs for path in pair)
    pixels = np.array([x.resize((32, 32), pillow().Resampling.NEAREST) for x in images], float)
    pixels = pixels.reshape(len(pairs), 2, -1)
    levels = np.median([sorted(len(np.unique(x)) for x in pair) for pair in pixels], axis=0)
    has_masks = levels[0] <= 16 and levels[1] > 48
    first, second = pixels.swapaxes(0, 1)
    are_alike = abs(first - second).sum() < 0.5 * abs(first - np.roll(second, 1, axis=0)).sum()
    return pairs[0] if are_named or has_masks or are_alike else []

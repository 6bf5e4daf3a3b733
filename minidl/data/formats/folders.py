"""Reads image files that lie in one folder per class."""

from collections import Counter
from pathlib import Path

import numpy as np

from minidl.data.images import peek_shape, read_image
from minidl.data.parts import Part, Shape, split_of
from minidl.data.streams import check_size

MAX_SIDE = 256  # larger photographs are shrunk, unless a shape is asked for

Sample = tuple[Path, str | None]  # a file and its class


def read_folders(root: Path, files: list[Path], shape: Shape | None, limit: int) -> dict[str, Part]:
    """The parts that the image `files` under `root` make, all at one size."""
    from tqdm import tqdm

    splits = _sort_into_splits(root, files)
    files = [path for samples in splits.values() for path, _ in samples]
    channels, height, width = shape or _common_shape(files, limit)
    check_size(
        f"{root} ({len(files):,} images of {height}x{width})",
        len(files) * channels * height * width,
        limit,
    )
    images = np.empty((len(files), height, width, channels), np.uint8)
    is_grey = shape is None  # drawing programs save grey pictures as RGB
    progress = tqdm(files, "reading images", unit="image", delay=1, leave=False, disable=None)
    for row, path in enumerate(progress):
        images[row] = np.atleast_3d(read_image(path, (channels, height, width), max_bytes=limit))
        is_grey = is_grey and bool((images[row] == images[row, ..., :1]).all())
    if is_grey:
        images = images[..., :1]

    parts, start = {}, 0
    for split, samples in splits.items():
        names = [name for _, name in samples]
        labels = None if None in names else np.array(names)
        parts[split] = Part(root, images[start : start + len(samples)], labels)
        start += len(samples)
    return parts


def _sort_into_splits(root: Path, files: list[Path]) -> dict[str, list[Sample]]:
    """Files lie at `class/file` or `split/class/file`, perhaps inside wrapping folders."""
    routes = _unwrapped({path: path.relative_to(root).parts[:-1] for path in files})
    # Only a folder that holds folders is a split: "train" beside "car" is a class.
    if not any(len(route) > 1 and split_of(route[0]) for route in routes.values()):
        return {"train": _samples(routes)}

    folders: dict[str, str] = {}
    for folder in sorted({route[0] for route in routes.values() if route}):
        split = split_of(folder)
        if split is not None and folders.setdefault(split, folder) != folder:
            raise ValueError(f"{root}: both {folders[split]} and {folder} look like a {split} part")
    return {
        split: _samples({path: route[1:] for path, route in routes.items() if route[:1] == (name,)})
        for split, name in folders.items()
    }


def _unwrapped(routes: dict[Path, tuple[str, ...]]) -> dict[Path, tuple[str, ...]]:
    """The routes without the folders that only wrap others, as unpacking an archive leaves."""
    while True:
        nested = {path: route for path, route in routes.items() if route}
        if len({route[0] for route in nested.values()}) != 1 or max(map(len, nested.values())) < 2:
            return routes
        routes = {path: route[1:] for path, route in nested.items()}


def _samples(routes: dict[Path, tuple[str, ...]]) -> list[Sample]:
    """Files beside the class folders are strays. With no class folders, there are no labels."""
    samples: list[Sample] = [(path, r[0]) for path, r in _unwrapped(routes).items() if r]
    return samples or [(path, None) for path in routes]


def _common_shape(files: list[Path], limit: int) -> Shape:
    """The commonest size, in colour if any image is."""
    shapes = [peek_shape(path, limit) for path in files]
    [((height, width), _)] = Counter(shape[1:] for shape in shapes).most_common(1)
    shrink = min(MAX_SIDE / max(height, width), 1)
    channels = max(shape[0] for shape in shapes)
    return channels, max(round(height * shrink), 1), max(round(width * shrink), 1)

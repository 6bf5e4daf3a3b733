"""`load`: from a name or a path to a training set and a test set, and a report on the way."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minidl._support.files import printable
from minidl.data.catalog import CATALOG, DIGITS, FILES, fetch
from minidl.data.dataset import Dataset
from minidl.data.files import size_limit
from minidl.data.formats.idx import read_idx
from minidl.data.layout import Options, Shape, first_few

MOST_CLASSES = 20  # that are listed
RESIZES = "stretch", "crop", "pad", "digit"
SAMPLE_FOLDER = Path(__file__).parent / "sample"


def load(
    source: str | os.PathLike[str] = "sample",
    *,
    shape: Shape | None = None,
    layout: str | None = None,
    resize: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    label_column: int | str | None = None,
    channel_order: str | None = None,
    max_bytes: int | None = None,
) -> tuple[Dataset, Dataset | None]:
    """Read a data set as `(train, test)`. Without a labelled test part, `test` is a validation
    part if the source has one. Without either part, it is None.

    `source` is "sample" (built in), "mnist", "fashion", "kmnist" or "cifar10" (downloaded once), or
    a file, a folder or an archive. If that can be read in several ways, the error lists each
    `layout`. Images are uint8 `(N, H, W)` or `(N, H, W, C)`. Labels are int64 `(N,)`, masks
    `(N, H, W)`, float32 targets `(N, k)`, or None.

    `shape` is `(C, H, W)`. Rows of pixels are folded into it, with the `channel_order` "first" or
    "last". Image files are fitted to it: `resize` is "stretch", "crop", "pad" or "digit".
    `pixel_range` is `(black, white)`, and `label_column` a table's column, by name or from 0. Over
    `max_bytes` (default: MINIDL_MAX_BYTES, or 2 GiB), a folder of images is read lazily, and any
    other source is refused.
    """
    choices = shape, layout, resize, pixel_range, label_column, channel_order
    found = read(source, Options(size_limit(max_bytes), *choices))
    for warning in found.options.warnings:
        warnings.warn(f"{source}: {warning}", stacklevel=2)
    return found.train, found.test


def read(source: str | os.PathLike[str], options: Options) -> "Source":
    """`load`, with all that was found out on the way."""
    _check(options)
    if source == "sample":
        return _read_known([SAMPLE_FOLDER / file for file in FILES], DIGITS, options)
    path = Path(source).expanduser()
    is_name = isinstance(source, str) and source in CATALOG
    if is_name and not (source == "cifar10" and path.exists()):
        files = fetch(str(source))
        if len(files) > 1:
            return _read_known(files, CATALOG[str(source)].class_names, options)
        path = files[0]
    if source == "" or not path.exists():
        raise FileNotFoundError(
            f"no data at {os.fspath(source)!r}: it is not a file or folder, "
            f"nor one of the names sample, {', '.join(CATALOG)}"
        )
    from minidl.data.discovery import read_source  # the readers stay out of `import minidl`

    return Source(*read_source(path, options), options)


def _check(options: Options) -> None:
    shape, bounds = options.shape, options.pixel_range
    if shape is not None and (len(shape) != 3 or min(shape) < 1):
        raise ValueError(f"load: shape must be (channels, height, width), got {shape}")
    if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
        form = "(black, white), with black lower"
        raise ValueError(f"load: pixel_range must be {form}, got {bounds}")
    for name, allowed in {"resize": RESIZES, "channel_order": ("first", "last")}.items():
        if (given := getattr(options, name)) not in (None, *allowed):
            raise ValueError(f"load: {name} is one of {', '.join(allowed)}, got {given!r}")


def _read_known(files: list[Path], names: Sequence[str], options: Options) -> "Source":
    x, y, x_test, y_test = (read_idx(file, options.limit) for file in files)
    parts = {"train": Dataset(x, y, names), "test": Dataset(x_test, y_test, names)}
    return Source("idx", parts, f"{files[1].name}, {files[3].name}", [], options)


@dataclass
class Source:
    """A data set as it was read. `str` gives a report."""

    layout: str
    parts: dict[str, Dataset]  # any of "train", "test" and "validation". The first is trained on
    labels_from: str
    skipped: list[str]
    options: Options  # with what the readers decided

    @property
    def train(self) -> Dataset:
        return next(iter(self.parts.values()))

    @property
    def test(self) -> Dataset | None:
        """What `load` returns as the test set, which may be the validation part."""
        return [*self.parts.values(), None][1]

    def __str__(self) -> str:
        channels, height, width = self.train.input_shape
        colour = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
        lines = [("layout", self.layout), ("images", f"{height}x{width}, {colour}")]
        lines += [(name, f"{len(x):,} images, {_targets(x)}") for name, x in self.parts.items()]
        if any(part.labels is not None for part in self.parts.values()):
            lines.append(("labels", f"from {self.labels_from}"))
        if self.skipped:
            count = f"{len(self.skipped):,} of the files"
            lines.append(("skipped", f"{count}: {first_few(self.skipped)}"))
        lines += [("note", note) for note in self.options.notes]
        lines += [("warning", warning) for warning in self.options.warnings]
        return "\n".join(printable(f"{title + ':':<12}{text}") for title, text in lines)


def _targets(dataset: Dataset) -> str:
    labels, names = dataset.labels, dataset.class_names
    if labels is None:
        return "no labels"
    if labels.ndim > 2:
        return "each with a mask"
    if labels.dtype.kind == "f":
        kind = "yes-or-no labels" if np.isin(labels, (0, 1)).all() else "numbers"
        columns = f": {first_few(names, MOST_CLASSES)}" if names else ""
        return f"each with {labels.shape[1]} {kind}{columns}"
    found, counts = np.unique(labels, return_counts=True)
    shown = [f"{names[x] if names else x} ({n:,})" for x, n in zip(found, counts, strict=True)]
    return f"{len(found):,} classes: {first_few(shown, MOST_CLASSES)}"

"""A source that has been read, and its description."""

from dataclasses import dataclass

import numpy as np

from minidl.data.dataset import Dataset
from minidl.data.reading import Options, some
from minidl.files import printable

MOST_CLASSES = 20  # that are listed


@dataclass
class Source:
    """The `parts`, of which the first is for training. `options` holds what the readers decided."""

    layout: str
    parts: dict[str, Dataset]
    skipped: list[str]
    options: Options

    @property
    def train(self) -> Dataset:
        return next(iter(self.parts.values()))

    @property
    def test(self) -> Dataset | None:
        return [*self.parts.values(), None][1]

    def __str__(self) -> str:
        channels, height, width = self.train.input_shape
        colour = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
        lines = [("layout", self.layout), ("images", f"{height}x{width}, {colour}")]
        lines += [(name, f"{len(x):,} images, {_targets(x)}") for name, x in self.parts.items()]
        if self.skipped:
            lines.append(("skipped", f"{len(self.skipped):,} of the files: {some(self.skipped)}"))
        lines += [("note", note) for note in self.options.notes]
        return printable("\n".join(f"{title + ':':<12}{text}" for title, text in lines))


def _targets(dataset: Dataset) -> str:
    labels, names = dataset.labels, dataset.class_names
    if labels is None:
        return "no labels"
    if labels.ndim > 2:
        return "each with a mask"
    if labels.dtype.kind == "f":
        kind = "yes-or-no labels" if np.isin(labels, (0, 1)).all() else "numbers"
        return f"each with {labels.shape[1]} {kind}" + (
            f": {some(names, MOST_CLASSES)}" if names else ""
        )
    found, counts = np.unique(labels, return_counts=True)
    shown = [f"{names[x] if names else x} ({n:,})" for x, n in zip(found, counts, strict=True)]
    return f"{len(found):,} classes: {some(shown, MOST_CLASSES)}"

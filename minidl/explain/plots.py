"""Pictures of a training run and its results, drawn with Matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data import Dataset
from minidl.explain.scorecard import Scorecard
from minidl.extras import require
from minidl.files import atomic_write, printable

MOST_NAMED_CLASSES = 30  # beyond this, a confusion matrix has no room for names and counts
PLAIN: dict[str, Any] = {"parse_math": False}  # so that a $ in a class name stays a $


def learning_curves(history: Sequence[dict[str, Any]], held_out: str, path: Path) -> None:
    """Loss and accuracy by epoch, on the training data and on the part named `held_out`."""
    figure = _figure(9, 3.6)
    epochs = [entry["epoch"] for entry in history]
    for axes, key in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        axes.plot(
            epochs, [entry[key] for entry in history], "o-", label="training, during the epoch"
        )
        scores = [entry[f"validation_{key}"] for entry in history]
        axes.plot(epochs, scores, "s--", label=f"{held_out}, at its end")
        axes.set(xlabel="epoch", title=key.capitalize())
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    axes.yaxis.set_major_formatter("{x:.1%}")
    axes.legend()
    _save(figure, path)


def confusion_matrix(card: Scorecard, path: Path) -> None:
    """How often each class was taken for each other. Only the mistakes are coloured."""
    counts, classes = card.confusion(), len(card.class_names)
    mistakes = np.where(np.eye(classes, dtype=bool), np.nan, counts)
    most = max(np.nanmax(mistakes), 1)
    side = min(3 + 0.4 * classes, 14)
    figure = _figure(side, side)
    axes = figure.subplots()
    axes.imshow(mistakes, cmap="Oranges", vmin=0, vmax=most)
    axes.set(xlabel="predicted class", ylabel="true class", facecolor="0.88")
    axes.set_title(f"Confusion matrix: accuracy {card.accuracy:.2%}")
    if classes <= MOST_NAMED_CLASSES:
        names = [_short(name) for name in card.class_names]
        slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(classes), names, **slant, **PLAIN)
        axes.set_yticks(range(classes), names, **PLAIN)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if mistakes[row, column] > 0.6 * most else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    _save(figure, path)


def worst_mistakes(
    card: Scorecard, images: NDArray[Any], path: Path, files: Sequence[str] | None = None
) -> None:
    """The images on which the model was most wrong. `images` are as a Dataset holds them."""
    worst = card.worst_mistakes(24)
    columns, rows = 6, max(-(-len(worst) // 6), 1)
    figure = _figure(1.7 * columns, 2 * rows + 0.4)
    figure.suptitle("The worst mistakes" if len(worst) else "No mistakes")
    for place, index in enumerate(worst, start=1):
        axes = figure.add_subplot(rows, columns, place)
        true, guess = card.labels[index], card.predictions[index]
        title = (
            f"true: {_short(card.class_names[true])}\n"
            f"model: {_short(card.class_names[guess])} ({card.probabilities[index, guess]:.0%})"
        )
        title += f"\n{_short(printable(Path(files[index]).name))}" if files else ""
        axes.imshow(_displayable(images[index]), cmap="gray")
        axes.set_title(title, fontsize=9, **PLAIN)
        axes.set_axis_off()
    _save(figure, path)


def contact_sheet(dataset: Dataset, path: Path, columns: int = 10, most_rows: int = 12) -> None:
    """A row of images for each of the first classes. Masks stand below their images."""
    labels, everything = dataset.labels, np.arange(len(dataset))
    groups = {"": everything}
    if labels is not None and labels.ndim == 1 and labels.dtype.kind == "i":
        names = dataset.class_names or range(dataset.num_classes)
        groups = {str(names[x]): everything[labels == x] for x in np.unique(labels)[:most_rows]}
    rows = []
    for name, members in groups.items():
        chosen = members[:: max(len(members) // columns, 1)][:columns]
        rows.append((name, [_displayable(dataset.images[index]) for index in chosen], "gray"))
        if labels is not None and labels.ndim == 3:
            rows.append(("masks", [labels[index] for index in chosen], "viridis"))
    figure = _figure(columns + 1.3, len(rows) + 0.1)
    for cells, (name, images, colours) in zip(
        figure.subplots(len(rows), columns, squeeze=False), rows, strict=True
    ):
        cells[0].set_ylabel(_short(printable(name)), rotation=0, ha="right", va="center", **PLAIN)
        for axes, image in zip(cells, images, strict=False):
            axes.imshow(image, cmap=colours, vmin=0, vmax=255 if colours == "gray" else None)
        for axes in cells:
            axes.set(xticks=[], yticks=[], frame_on=False)
    _save(figure, path)


def _displayable(image: NDArray[Any]) -> NDArray[Any]:
    """One sample as `(H, W)` or `(H, W, 3)`."""
    if image.dtype != np.uint8:  # float samples are (C, H, W), on any scale
        image = np.moveaxis(image - image.min(), 0, -1) / (np.ptp(image) or 1)
    return image if image.ndim == 2 or image.shape[2] == 3 else image[:, :, 0]


def _short(name: str) -> str:
    return name if len(name) <= 14 else name[:13] + "…"


def _figure(width: float, height: float) -> Any:
    # A bare Figure needs no screen, and leaves pyplot's global state alone.
    figures = require("matplotlib.figure", "plot", "Plotting")
    return figures.Figure((width, height), dpi=110, layout="constrained")


def _save(figure: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")

"""Pictures of a training run and its results, drawn with Matplotlib.

Each function returns a figure that a notebook shows, and saves it as a PNG if it is given a `path`.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl._support.extras import require
from minidl._support.files import atomic_write, printable
from minidl.data import Dataset
from minidl.explain.health import Signal
from minidl.explain.scorecard import Scorecard

MOST_NAMED_CLASSES = 30  # beyond this, a confusion matrix has no room for names and counts
MOST_DRAWN_CLASSES = 1000  # beyond this, it has no pixel for each pair
PLAIN: dict[str, Any] = {"parse_math": False}  # so that a $ in a class name stays a $
Target = str | Path | None


def learning_curves(
    history: Sequence[dict[str, Any]], held_out: str = "validation", path: Target = None
) -> Any:
    """The loss and each metric by epoch, on the training data and on the part named `held_out`."""
    if not history:
        raise ValueError("learning_curves: the history has no epochs")
    last = history[-1]
    keys = [key for key in last if key in ("loss", "accuracy") or f"validation_{key}" in last]
    figure = _figure(4.5 * len(keys), 3.6)
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for name, style, label in [
            (key, "o-", "training, during the epoch"),
            (f"validation_{key}", "s--", f"{held_out}, at its end"),
        ]:
            if points := [(x["epoch"], x[name]) for x in history if x.get(name) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set_title(key.capitalize(), **PLAIN)
        axes.set_xlabel("epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        if key.endswith("accuracy"):
            axes.yaxis.set_major_formatter("{x:.1%}")
    axes.legend()
    return _finish(figure, path)


def signals(layers: Sequence[Signal], path: Target = None) -> Any:
    """How the signal spreads going forward, and how large the gradient is coming back."""
    figure = _figure(min(max(7, 0.3 * len(layers)), 20), 6)
    forward, backward = figure.subplots(2, sharex=True)
    forward.semilogy([x.std or np.nan for x in layers], "o-", label="over all elements")
    forward.semilogy([x.variation or np.nan for x in layers], "s--", label="from sample to sample")
    forward.set_title("Standard deviation of each layer's output")
    forward.legend()
    backward.semilogy([x.grad_norm or np.nan for x in layers], "o-", color="tab:red")
    backward.set_title("Norm of the gradient there")
    backward.set_xticks(range(len(layers)), [x.name for x in layers], rotation=90, **PLAIN)
    for axes in (forward, backward):
        axes.grid(alpha=0.3)
    return _finish(figure, path)


def confusion_matrix(card: Scorecard, path: Target = None) -> Any:
    """How often each class was taken for each other. Only the mistakes are coloured."""
    is_whole = len(card.class_names) <= MOST_DRAWN_CLASSES
    shown = card.most_confused(MOST_DRAWN_CLASSES if is_whole else MOST_NAMED_CLASSES)
    counts, classes = card.confusion(shown), len(shown)
    mistakes = np.where(np.eye(classes, dtype=bool), np.nan, counts)
    most = max(np.nanmax(mistakes), 1)
    side = min(3 + 0.4 * classes, 14)
    figure = _figure(side, side)
    axes = figure.subplots()
    axes.imshow(mistakes, cmap="Oranges", vmin=0, vmax=most)
    axes.set(xlabel="predicted class", ylabel="true class", facecolor="0.88")
    which = "" if is_whole else f" of the {classes} most confused classes"
    axes.set_title(f"Confusion matrix{which}: accuracy {card.accuracy:.2%}")
    if classes <= MOST_NAMED_CLASSES:
        names = [_short(card.class_names[number]) for number in shown]
        slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(classes), names, **slant, **PLAIN)
        axes.set_yticks(range(classes), names, **PLAIN)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if mistakes[row, column] > 0.6 * most else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    return _finish(figure, path)


def worst_mistakes(
    card: Scorecard, images: NDArray[Any], path: Target = None, files: Sequence[str] | None = None
) -> Any:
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
            f"model: {_short(card.class_names[guess])} ({card.confidences[index]:.0%})"
        )
        title += f"\n{_short(printable(Path(files[index]).name))}" if files else ""
        axes.imshow(_displayable(images[index]), cmap="gray")
        axes.set_title(title, fontsize=9, **PLAIN)
        axes.set_axis_off()
    return _finish(figure, path)


def contact_sheet(
    dataset: Dataset, path: Target = None, columns: int = 10, most_rows: int = 12
) -> Any:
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
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for cells, (name, images, colours) in zip(grid, rows, strict=True):
        cells[0].set_ylabel(_short(printable(name)), rotation=0, ha="right", va="center", **PLAIN)
        for axes, image in zip(cells, images, strict=False):
            axes.imshow(image, cmap=colours, vmin=0, vmax=255 if colours == "gray" else None)
        for axes in cells:
            axes.set(xticks=[], yticks=[], frame_on=False)
    return _finish(figure, path)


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


def _finish(figure: Any, path: Target) -> Any:
    def png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    figure._repr_png_ = png  # a notebook knows how to show only the figures that pyplot made
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(png())
    return figure

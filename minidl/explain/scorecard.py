"""How a classifier did on labelled images, class by class."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Scorecard:
    """True `labels` `(N,)` beside the model's `probabilities` `(N, classes)`."""

    labels: NDArray[Any]
    probabilities: NDArray[Any]
    class_names: tuple[str, ...]

    @cached_property
    def predictions(self) -> NDArray[Any]:
        """The most probable class of each image, `(N,)`."""
        return np.asarray(self.probabilities.argmax(axis=1))

    @property
    def accuracy(self) -> float:
        """The fraction of the images that got their true class."""
        return float((self.predictions == self.labels).mean())

    def confusion(self) -> NDArray[Any]:
        """Counts `(classes, classes)`: a row for each true class, a column for each prediction."""
        classes = len(self.class_names)
        pairs = self.labels * classes + self.predictions
        return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)

    def per_class(self) -> list[dict[str, Any]]:
        """Each class's samples, precision and recall. A fraction of no samples is None."""
        true, predicted, hits = (
            np.bincount(values, minlength=len(self.class_names)).tolist()
            for values in (
                self.labels,
                self.predictions,
                self.labels[self.labels == self.predictions],
            )
        )
        return [
            {
                "class": name,
                "samples": true[i],
                "precision": hits[i] / predicted[i] if predicted[i] else None,
                "recall": hits[i] / true[i] if true[i] else None,
            }
            for i, name in enumerate(self.class_names)
        ]

    def worst_mistakes(self, count: int) -> NDArray[Any]:
        """The numbers of the misjudged images whose true class got the least probability."""
        wrong = np.flatnonzero(self.predictions != self.labels)
        return wrong[np.argsort(self.probabilities[wrong, self.labels[wrong]])][:count]

    def __str__(self) -> str:
        width = max(len("class"), *map(len, self.class_names))
        lines = [f"{'class':<{width}}  samples  precision   recall"]
        for row in self.per_class():
            precision, recall = (
                "-" if row[key] is None else f"{row[key]:.2%}" for key in ("precision", "recall")
            )
            lines.append(
                f"{row['class']:<{width}}  {row['samples']:>7}  {precision:>9}  {recall:>7}"
            )
        return "\n".join(lines)

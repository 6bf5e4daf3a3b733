"""How a classifier did on labelled images, class by class."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Scorecard:
    """True `labels` `(N,)` beside the model's `predictions`, and its `confidences` in those.

    `probabilities` is `(N, classes)`, or yields it in blocks of rows. It is not kept.
    """

    def __init__(
        self,
        labels: NDArray[Any],
        probabilities: NDArray[Any] | Iterator[NDArray[Any]],
        class_names: tuple[str, ...],
    ) -> None:
        self.labels, self.class_names = labels, class_names
        columns, done = [], 0
        for block in probabilities if isinstance(probabilities, Iterator) else [probabilities]:
            of_truth = block[np.arange(len(block)), labels[done : done + len(block)]]
            done += len(block)
            columns.append((block.argmax(axis=1), block.max(axis=1), of_truth))
        joined = map(np.concatenate, zip(*columns, strict=True))
        self.predictions, self.confidences, self._of_truth = joined

    @property
    def accuracy(self) -> float:
        """The fraction of the images that got their true class."""
        return float((self.predictions == self.labels).mean())

    def confusion(self, classes: NDArray[Any] | None = None) -> NDArray[Any]:
        """Counts among `classes`: a row for each true class, a column for each prediction."""
        classes = np.arange(len(self.class_names)) if classes is None else classes
        places = np.full(len(self.class_names), len(classes))  # all others share a last place
        places[classes] = np.arange(len(classes))
        counts = np.zeros((len(classes) + 1, len(classes) + 1), int)
        np.add.at(counts, (places[self.labels], places[self.predictions]), 1)
        return counts[:-1, :-1]

    def most_confused(self, count: int) -> NDArray[Any]:
        """The numbers of the `count` classes that are in the most mistakes, in their own order."""
        wrong = self.predictions != self.labels
        involved = np.concatenate([self.labels[wrong], self.predictions[wrong]])
        mistakes = np.bincount(involved, minlength=len(self.class_names))
        return np.sort(np.argsort(-mistakes, kind="stable")[:count])

    def per_class(self) -> list[dict[str, Any]]:
        """Each class's samples, precision and recall. A fraction of no samples is None."""
        recognised = self.labels[self.labels == self.predictions]
        true, predicted, hits = (
            np.bincount(values, minlength=len(self.class_names)).tolist()
            for values in (self.labels, self.predictions, recognised)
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
        return wrong[np.argsort(self._of_truth[wrong])][:count]

    def __str__(self) -> str:
        width = max(len("class"), *map(len, self.class_names))
        lines = [f"{'class':<{width}}  samples  precision   recall"]
        for row in self.per_class():
            name, samples, *fractions = row.values()
            precision, recall = ("-" if x is None else f"{x:.2%}" for x in fractions)
            lines.append(f"{name:<{width}}  {samples:>7}  {precision:>9}  {recall:>7}")
        return "\n".join(lines)

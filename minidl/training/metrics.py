"""The figures that training reports: the default metrics, and their means over batches."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass
from typing import Any, TypeAlias

import numpy as np

from minidl._support.containers import leaves
from minidl.core import Tensor
from minidl.nn import functional as F

# For each name, a sum and the number of its terms. Both may be arrays on the device.
Sums: TypeAlias = dict[str, Any]

_THRESHOLDS: dict[Any, float] = {F.binary_cross_entropy_with_logits: 0, F.binary_cross_entropy: 0.5}
_DISTANCES = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss


@dataclass(frozen=True, repr=False)
class Metrics:
    """The mean loss and the accuracy, from 0 to 1, over some samples.

    The accuracy is None unless the targets are class labels. `metrics` holds the others by name,
    and `result["dice"]` reads any of them.
    """

    loss: float
    accuracy: float | None
    samples: int
    metrics: InitVar[Mapping[str, float] | None] = None

    def __post_init__(self, metrics: Mapping[str, float] | None) -> None:
        object.__setattr__(self, "metrics", dict(metrics or {}))

    def as_dict(self) -> dict[str, Any]:
        """The loss, the accuracy and the other metrics."""
        return {"loss": self.loss, "accuracy": self.accuracy, **vars(self)["metrics"]}

    def __getitem__(self, name: str) -> Any:
        return self.as_dict()[name]

    def __repr__(self) -> str:
        others = f", metrics={vars(self)['metrics']}" if vars(self)["metrics"] else ""
        fields = f"loss={self.loss}, accuracy={self.accuracy}, samples={self.samples}"
        return f"Metrics({fields}{others})"


class Tally:
    """Sums over batches, starting from those of `parts`. They stay on the device until read."""

    def __init__(self, parts: Iterable[Sums] = ()) -> None:
        self._sums: Sums = {"loss": (0, 0)}
        for part in parts:
            self.add(part)

    def add(self, sums: Sums) -> None:
        """Count one batch."""
        for name, (total, count) in sums.items():
            total_so_far, count_so_far = self._sums.get(name, (0, 0))
            self._sums[name] = total_so_far + total, count_so_far + count

    def totals(self) -> Sums:
        """The sums as Python numbers."""
        return {name: [float(total), int(count)] for name, (total, count) in self._sums.items()}

    def metrics(self) -> Metrics:
        """The means so far."""
        totals = self.totals()
        means = {name: total / count for name, (total, count) in totals.items() if count}
        loss, accuracy = means.pop("loss", np.nan), means.pop("accuracy", None)
        return Metrics(loss, accuracy, totals["loss"][1], means)


def weighted(name: str, mean: Any, samples: int) -> tuple[Any, int]:
    """A batch's mean, be it a number or a Tensor, as a sum."""
    if np.size(mean) != 1 or mean is None:
        got = getattr(mean, "shape", mean)
        raise ValueError(f"the {name} must be one mean for the batch, got {got}")
    if isinstance(mean, Tensor):
        return mean.data.astype(np.float64).reshape(()) * samples, samples
    return float(np.asarray(mean).item()) * samples, samples


def scores_in(output: Any) -> Any:
    """Of a model's several outputs, the first holds the scores."""
    return next((leaf for _, leaf in leaves(output)), None)


def default_metrics(loss: Callable[..., Any], output: Any, target: Any) -> Sums:
    """Those that suit the loss and the targets."""
    output = scores_in(output)
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return {}
    options = loss.keywords if isinstance(loss, functools.partial) else {}
    loss = loss.func if isinstance(loss, functools.partial) else loss
    scores, truth = output.data, target.data

    are_labels = target.dtype.kind in "iu" and target.shape == output.shape[:1] + output.shape[2:]
    if are_labels and output.ndim > 1 and output.shape[1] > 1:
        counts = (truth >= 0) & (truth < output.shape[1])  # any other label is one to ignore
        if "ignore_index" in options:
            counts &= truth != options["ignore_index"]
        return {"accuracy": (((scores.argmax(axis=1) == truth) & counts).sum(), counts.sum())}
    if output.shape != target.shape:
        return {}
    if any(loss is other for other in _THRESHOLDS):
        agrees = (scores > _THRESHOLDS[loss]) == (truth > 0.5)
        return {"binary_accuracy": (agrees.sum(), target.size)}
    if any(loss is other for other in _DISTANCES):
        return {"mae": (abs(scores - truth).sum(dtype=np.float64), target.size)}
    return {}

"""Running a model over a data set without training it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl import nn
from minidl.backend import backend_for, use_backend
from minidl.data import DataLoader
from minidl.nn import functional as F
from minidl.tape import no_grad
from minidl.tensor import Tensor
from minidl.training.progress import progress_bar

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

BATCH_SIZE = 128  # for a data set that comes without a DataLoader


@dataclass(frozen=True)
class Metrics:
    """The mean loss and the accuracy, from 0 to 1, over some samples.

    The accuracy is None unless the targets are class labels.
    """

    loss: float
    accuracy: float | None
    samples: int


class Tally:
    """Sums over batches. They stay on the device until `totals` is called."""

    def __init__(self, loss: float = 0, correct: float = 0, judged: int = 0, samples: int = 0):
        self.loss: Any = loss
        self.correct: Any = correct
        self.judged, self.samples = judged, samples

    def add(self, mean_loss: Tensor, output: Tensor, target: Tensor) -> None:
        """Count one batch."""
        self.loss = self.loss + mean_loss.data.astype(np.float64) * len(target)
        self.samples += len(target)
        if target.dtype.kind in "iu" and output.ndim == target.ndim + 1 and output.shape[1] > 1:
            self.correct = self.correct + (output.data.argmax(axis=1) == target.data).sum()
            self.judged += target.size

    def totals(self) -> list[Any]:
        """The sums as Python numbers: the arguments that would rebuild this tally."""
        return [float(self.loss), int(self.correct), self.judged, self.samples]

    def metrics(self) -> Metrics:
        """The means so far."""
        loss, correct, judged, samples = self.totals()
        return Metrics(loss / max(samples, 1), correct / judged if judged else None, samples)


def evaluate(
    model: nn.Module, data: Any, loss: Loss = F.cross_entropy, *, progress: bool = True
) -> Metrics:
    """The mean loss and the accuracy on `data`, a Dataset or a DataLoader, in inference mode."""
    loader, tally = as_loader("evaluate", data, BATCH_SIZE), Tally()
    with _inference(model), progress_bar("evaluate", len(loader), progress) as bar:
        for x, y in loader:
            output = model(x)
            tally.add(loss(output, labelled("evaluate", y)), output, y)
            bar.update()
    return tally.metrics()


def predict(model: nn.Module, data: Any) -> NDArray[Any]:
    """The model's outputs `(samples, ...)` for a Dataset or a DataLoader, in inference mode."""
    with _inference(model):
        batches = as_loader("predict", data, BATCH_SIZE)
        return np.concatenate([model(x).numpy() for x, _ in batches])


def as_loader(op: str, data: Any, batch_size: int, shuffle: bool = False) -> DataLoader:
    """`data` as a DataLoader with at least one batch."""
    loader = data if isinstance(data, DataLoader) else DataLoader(data, batch_size, shuffle)
    if not len(loader):
        raise ValueError(f"{op}: the data has no batch. Its samples number {len(loader.dataset)}")
    return loader


def labelled(op: str, target: Tensor | None) -> Tensor:
    """`target`, which must exist."""
    if target is None:
        raise ValueError(f"{op}: the data has no labels")
    return target


@contextlib.contextmanager
def running(model: nn.Module, training: bool) -> Iterator[None]:
    """Put `model` in one mode for a while, and make new batches appear on its device."""
    modes = [(module, module.training) for module in model.modules()]
    device = next((parameter.device for parameter in model.parameters()), None)
    try:
        with use_backend(backend_for(device)):
            model.train(training)
            yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextlib.contextmanager
def _inference(model: nn.Module) -> Iterator[None]:
    with running(model, training=False), no_grad():
        yield

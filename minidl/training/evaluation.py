"""Running a model over a data set without training it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl import nn
from minidl.backend import backend_for, use_backend
from minidl.compiler.compiled import as_asked
from minidl.data import DataLoader
from minidl.nn import functional as F
from minidl.tape import no_grad
from minidl.tensor import Tensor
from minidl.training.distributed import ALONE, World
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
    """Sums over batches. They stay on the device until `totals` is called.

    It starts from the sum of `parts`, which are the totals of other tallies.
    """

    def __init__(self, parts: Iterable[list[Any]] = ()) -> None:
        sums: list[Any] = [sum(column) for column in zip([0, 0, 0, 0], *parts, strict=True)]
        self.loss, self.correct, self.judged, self.samples = sums

    def add(self, mean_loss: Tensor, output: Tensor, target: Tensor) -> None:
        """Count one batch."""
        if mean_loss.size != 1:
            raise ValueError(f"the loss must be one mean for the batch, got {mean_loss.shape}")
        self.loss = self.loss + mean_loss.data.astype(np.float64).reshape(()) * len(target)
        self.samples += len(target)
        if target.dtype.kind in "iu" and output.ndim == target.ndim + 1 and output.shape[1] > 1:
            self.correct = self.correct + (output.data.argmax(axis=1) == target.data).sum()
            self.judged += target.size

    def totals(self) -> list[Any]:
        """The sums as Python numbers: loss, correct labels, all labels, and samples."""
        return [float(self.loss), int(self.correct), self.judged, self.samples]

    def metrics(self) -> Metrics:
        """The means so far."""
        loss, correct, judged, samples = self.totals()
        return Metrics(loss / max(samples, 1), correct / judged if judged else None, samples)


def evaluate(
    model: nn.Module,
    data: Any,
    loss: Loss = F.cross_entropy,
    *,
    progress: bool = True,
    world: World = ALONE,
    compile: bool | str = "auto",
) -> Metrics:
    """The mean loss and the accuracy on `data`, a Dataset or a DataLoader, in inference mode.

    The ranks of a `world` take the batches in turn, and each returns the result for all of them.
    `compile` is as in `fit`.
    """
    model = as_asked("evaluate", model, compile)
    loader, tally = as_loader("evaluate", data, BATCH_SIZE), Tally()
    seed = world.epoch_seed(loader) if loader.shuffle else 0
    plan = loader.plan(seed)[world.rank :: world.size]
    shows_bar = progress and world.rank == 0
    with _inference(model), progress_bar("evaluate", len(plan), shows_bar) as bar:
        for x, y in loader.fetch(plan):
            output = model(x)
            tally.add(loss(output, labelled("evaluate", y)), output, y)
            bar.update()
    return Tally(world.gather(tally.totals())).metrics()


def predict(model: nn.Module, data: Any, *, compile: bool | str = "auto") -> NDArray[Any]:
    """The model's outputs `(samples, ...)` for a Dataset or a DataLoader, in inference mode.

    `compile` is as in `fit`.
    """
    model = as_asked("predict", model, compile)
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

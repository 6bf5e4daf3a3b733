"""Trains a small CNN on digits, with the learner's answer doing its part, and draws the result."""

import contextlib
import copy
import functools
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

import minidl
from minidl import nn, optim
from minidl.compiler.tracer import snapshot
from minidl.core import Array, Tensor
from minidl.course.exercise import Stopped
from minidl.course.pictures import Picture
from minidl.data import DataLoader, Dataset, load
from minidl.nn import functional as F

BATCH_SIZE = 50
POINTS, MEASURED = 10, 500  # of a curve, and the digits for each
# Seconds for 200 steps, since a right answer made of Python loops could take an hour.
PATIENCE = 120 if sys.platform == "emscripten" else 30

Batch: TypeAlias = tuple[Tensor, Tensor]
Classifier: TypeAlias = Callable[[Tensor], Tensor]  # from images to logits


class FunctionLayer(nn.Module):
    """The layer `function(x, *others)`. The others are parameters or layers, and are learnt."""

    def __init__(self, function: Callable[..., Tensor], *others: Any) -> None:
        self.function, self.others = function, list(others)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.others)


def network(parts: "Parts") -> nn.Sequential:
    """It has a stride, padding, overlapping windows and a pool, so that every answer matters."""
    return nn.Sequential(
        nn.Conv2D(1, 8, 5, stride=2, padding=2),  # (N, 8, 14, 14)
        nn.MaxPool2D(2),  # (N, 8, 7, 7)
        parts.activation(8),
        nn.Conv2D(8, 16, 3),  # (N, 16, 5, 5)
        parts.activation(16),
        nn.Flatten(),
        parts.classifier(400, 10),
    )


def learn(run: "Run", batches: Iterable[Batch]) -> Classifier:
    """The usual training loop."""
    model, parts = run.model, run.parts
    optimizer = parts.optimizer(model.parameters(), lr=parts.lr)
    for x, y in batches:
        model.zero_grad()
        parts.backward(parts.loss(model(parts.augment(x)), y))
        optimizer.step()
        run.after_step()
    parts.finish(model)
    return model.eval()


@dataclass
class Parts:
    """What the training is made of. Each exercise puts the learner's answer in one place."""

    backend: minidl.Backend = field(default_factory=minidl.Backend)
    activation: Callable[[int], nn.Module] = lambda channels: nn.ReLU()
    classifier: Callable[[int, int], nn.Module] = nn.Linear
    network: Callable[["Parts"], nn.Sequential] = network
    augment: Callable[[Tensor], Tensor] = lambda images: images
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    backward: Callable[[Tensor], None] = Tensor.backward
    optimizer: Callable[..., optim.Optimizer] = optim.Adam
    finish: Callable[[nn.Sequential], None] = lambda model: None
    learn: Callable[["Run", Iterable[Batch]], Classifier] = learn
    digits: int | None = None  # how many to train on, if not all
    epochs: int = 2
    lr: float = 0.01
    illustrate: Callable[[Picture, Array], object] | None = None  # adds to the digit's picture
    caption: str = "with your code"  # how the output and the curves describe this training
    without: dict[str, Any] | None = None  # the parts of a second run, which lacks the answer


class Run:
    """One training, from seed 0. `accuracy` is that on `test_set`, or None if patience ran out."""

    def __init__(self, parts: Parts, train_set: Dataset, test_set: Dataset) -> None:
        train_set = train_set.subset(slice(parts.digits))
        self.parts, self.steps, self.accuracy = parts, 0, None
        self.curves: dict[int, list[tuple[float, float]]] = {}  # by step: the two sets' scores
        self._measured = [_first(digits, MEASURED) for digits in (test_set, train_set)]
        with snapshot(), minidl.use_backend(parts.backend), contextlib.suppress(Stopped):
            minidl.manual_seed(0)
            self.model = parts.network(parts)
            loader = DataLoader(train_set, BATCH_SIZE, shuffle=True)
            self._total = parts.epochs * len(loader)
            self._deadline = time.monotonic() + PATIENCE * max(1, self._total / 200)
            classifier = parts.learn(self, (x for _ in range(parts.epochs) for x in loader))
            batches = DataLoader(test_set, 100)
            self.accuracy = sum(score(classifier, x, y)[1] * len(y) for x, y in batches)
            self.accuracy /= len(test_set)

    def after_step(self) -> None:
        """Count a step, and now and then add a point to the curves."""
        self.steps += 1
        if time.monotonic() >= self._deadline:
            raise Stopped
        if self.steps % max(1, self._total // POINTS) == 0:
            self.curves[self.steps] = [score(self.model.eval(), *x) for x in self._measured]
            self.model.train()


def score(classifier: Classifier, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """The loss and the accuracy."""
    with minidl.no_grad():
        logits = classifier(images)
    return F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).numpy().mean()


def _first(digits: Dataset, count: int) -> Any:
    return next(iter(DataLoader(digits, count)))


# The digit that the course follows


@functools.cache
def sample() -> Any:
    """The built-in training and test digits."""
    return load("sample")


def digit() -> Tensor:
    """The digit that the course follows, `(1, 1, 28, 28)`: a 7 that no network is trained on."""
    return Tensor(_first(sample()[1], 1)[0])


def cnn(trained: bool = True) -> nn.Sequential:
    """A new copy of the CNN that the exercises train, after two epochs or before them."""
    return copy.deepcopy(_cnn(trained)).train()


@functools.cache
def _cnn(trained: bool) -> nn.Sequential:
    model = Run(Parts(epochs=2 if trained else 0), *sample()).model
    model.zero_grad()
    return model


def draw(runs: list[Run]) -> Picture:
    """The digit's way through the first run's network and back, and then each run's curves."""
    picture, parts = Picture(), runs[0].parts
    with minidl.use_backend(parts.backend):
        _draw_digit(picture, parts, runs[0].model.eval())
    steps = list(runs[0].curves)
    names = parts.caption, "without it"
    curves = [np.array([run.curves[step] for step in steps]).T for run in runs]
    for index, (title, unit) in enumerate([("Loss", 1), ("Accuracy in %", 100)]):
        lines = {name: unit * curve[index] for name, curve in zip(names, curves, strict=False)}
        picture.chart(title, "step (solid: validation, dashed: training)", steps, lines)
    return picture


def _draw_digit(picture: Picture, parts: Parts, model: nn.Sequential) -> None:
    x, labels = _first(sample()[1], BATCH_SIZE)  # a BatchNorm needs the others beside it
    values, probes = [], []
    for layer in model:
        # A zero that is added is a leaf, so any backward pass leaves it the value's gradient.
        probes.append(minidl.zeros(x.shape, requires_grad=True))
        values.append(x.numpy()[0])
        x = layer(x + probes[-1])
    parts.backward(parts.loss(x[:1], labels[:1]))
    grads: list[Any] = [probe.grad for probe in probes]

    picture.maps("The digit", values[0])
    picture.maps("The filters that the first convolution learnt", next(iter(model.parameters())))
    picture.maps("Their feature maps (blue is positive, orange negative)", values[1])
    picture.maps("After the pool and the activation", values[3])
    picture.maps("The second convolution's feature maps, after its activation", values[-2])
    chances = F.softmax(x, 1).numpy()[0]
    names = [f"{label}: {chance:.0%}" for label, chance in enumerate(chances)]
    picture.maps("The probability of each class", chances[:, None, None], names)
    picture.maps("The loss's gradient, coming back to the second feature maps", grads[4][0])
    picture.maps("To the first feature maps, through the pool", grads[1][0])
    picture.maps("To the pixels", grads[0][0])
    if parts.illustrate:
        parts.illustrate(picture, values[0])

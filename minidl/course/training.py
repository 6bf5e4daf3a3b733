"""Trains a small CNN on digits, with the learner's answer doing its part."""

import collections
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import minidl
from minidl import nn, optim
from minidl.core.tensor import Tensor
from minidl.course.exercise import Exercise, Stopped
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F

EPOCHS, BATCH_SIZE = 2, 50
# Seconds for 200 steps, since a right answer made of Python loops could take an hour.
PATIENCE = 120 if sys.platform == "emscripten" else 30

Batches: TypeAlias = Iterable[tuple[Tensor, Tensor]]
Classifier: TypeAlias = Callable[[Tensor], Tensor]  # from images to logits


class Outcome(NamedTuple):
    accuracy: float | None  # None if patience ran out
    steps: int
    calls: dict[str, int]  # how often each of the learner's methods ran


class FunctionLayer(nn.Module):
    """The layer `function(x, *weights)`, which learns its weights."""

    def __init__(self, function: Callable[..., Tensor], *weights: Tensor) -> None:
        self.function, self.weights = function, [nn.Parameter(weight) for weight in weights]

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.weights)


def learn(parts: "Parts", batches: Batches) -> Classifier:
    """The usual training loop."""
    model = network(parts)
    parts.initialise(model)
    optimizer = parts.optimizer(model.parameters(), lr=0.01)
    for x, y in batches:
        model.zero_grad()
        parts.backward(parts.loss(model(x), y))
        optimizer.step()
    parts.finish(model)
    return model.eval()


@dataclass
class Parts:
    """What the training is made of. Each exercise puts the learner's answer in one place."""

    backend: minidl.Backend = field(default_factory=minidl.Backend)
    activation: Callable[[int], nn.Module] = lambda channels: nn.ReLU()
    classifier: Callable[[int, int], nn.Module] = nn.Linear
    initialise: Callable[[nn.Sequential], None] = lambda model: None
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    backward: Callable[[Tensor], None] = Tensor.backward
    optimizer: Callable[..., optim.Optimizer] = optim.Adam
    finish: Callable[[nn.Sequential], None] = lambda model: None
    learn: Callable[["Parts", Batches], Classifier] = learn


def train(exercise: Exercise, answer: Any, train_set: Dataset, test_set: Dataset) -> Outcome:
    """Train for two epochs, and test."""
    calls: dict[str, int] = collections.Counter()
    parts = Parts(**exercise.parts(_counted(answer, exercise, calls)))
    steps = 0

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        nonlocal steps
        loader = DataLoader(train_set, BATCH_SIZE, shuffle=True)
        deadline = time.monotonic() + PATIENCE * max(1, EPOCHS * len(loader) / 200)
        for _ in range(EPOCHS):
            for batch in loader:
                yield batch
                steps += 1
                if time.monotonic() >= deadline:
                    raise Stopped

    with minidl.use_backend(parts.backend):
        minidl.manual_seed(0)
        try:
            classifier = parts.learn(parts, batches())
        except Stopped:
            return Outcome(None, steps, calls)
        return Outcome(_accuracy(classifier, test_set), steps, calls)


def network(parts: Parts) -> nn.Sequential:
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


def _accuracy(model: Classifier, test_set: Dataset) -> float:
    with minidl.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(test_set, 100))
    return right / len(test_set)


def _counted(answer: Any, exercise: Exercise, calls: dict[str, int]) -> Any:
    """Like `answer`, and counts the calls of the functions that the learner wrote."""

    def counting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **options: Any) -> Any:
            calls[name] += 1
            return function(*args, **options)

        return counted

    if exercise.base is None:
        return counting(exercise.answer_name, answer)
    methods = {name: counting(name, getattr(answer, name)) for name in exercise.methods}
    return type(answer.__name__, (answer,), methods)

"""Trains a small CNN on the built-in sample, with the learner's class doing its part."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import minidl
from checker.exercise import Exercise
from minidl import nn
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F

EPOCHS = 2
PATIENCE = 30  # seconds; a right answer made of Python loops could take an hour


class Outcome(NamedTuple):
    accuracy: float | None  # None if patience ran out
    steps: int
    calls: dict[str, int]  # how often each of the learner's methods ran


def train(exercise: Exercise, answer: type, train_set: Dataset, test_set: Dataset) -> Outcome:
    """Train on the learner's backend, or on the plain backend with the learner's Op as a layer."""
    calls: dict[str, int] = collections.Counter()
    counted = _counted(answer, exercise, calls)
    layer = exercise.layer
    with minidl.use_backend(minidl.Backend() if layer else counted()):
        minidl.manual_seed(0)
        model = network(lambda channels: layer(counted, channels) if layer else nn.ReLU())
        optimizer = minidl.optim.Adam(model.parameters(), lr=0.01)
        steps, deadline = 0, time.monotonic() + PATIENCE
        for _ in range(EPOCHS):
            for x, y in DataLoader(train_set, batch_size=50, shuffle=True):
                model.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                steps += 1
                if time.monotonic() >= deadline:
                    return Outcome(None, steps, calls)
        return Outcome(_accuracy(model, test_set), steps, calls)


def network(activation: Callable[[int], nn.Module]) -> nn.Sequential:
    """It has a stride, padding, overlapping windows and a pool, so that every answer matters."""
    return nn.Sequential(
        nn.Conv2D(1, 8, 5, stride=2, padding=2),  # (N, 8, 14, 14)
        nn.MaxPool2D(2),  # (N, 8, 7, 7)
        activation(8),
        nn.Conv2D(8, 16, 3),  # (N, 16, 5, 5)
        activation(16),
        nn.Flatten(),
        nn.Linear(400, 10),
    )


def _accuracy(model: nn.Module, test_set: Dataset) -> float:
    with minidl.no_grad():
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(test_set, 100))
    return right / len(test_set)


def _counted(answer: type, exercise: Exercise, calls: dict[str, int]) -> type:
    """A subclass of `answer` that counts the calls of the methods that the learner wrote."""

    def counting(name: str) -> Callable[..., Any]:
        def method(*args: Any, **options: Any) -> Any:
            calls[name] += 1
            return getattr(answer, name)(*args, **options)

        return method

    return type(answer.__name__, (answer,), {name: counting(name) for name in exercise.methods})

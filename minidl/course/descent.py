"""The exercise in which the learner writes gradient descent."""

from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl.backend import Array
from minidl.course import training
from minidl.course.exercise import Arguments, Check, Exercise, counting
from minidl.course.search import Settings
from minidl.tensor import Tensor

LEARNING_RATE = 0.2


def descent_input(settings: Settings) -> Arguments:
    steps, size, lr = settings.values()
    batches = counting((steps, size), "float64") ** 2
    return {"w": counting([size], "float64", start=10), "batches": batches, "lr": lr}


def descended(w: Array, batches: Array, lr: float) -> Array:
    for batch in batches:
        w = (1 - lr) * w + lr * batch
    return w


def run(answer: Any, w: Array, batches: Array, lr: float) -> Any:
    return answer(w, lambda w, batch: w - batch, iter(batches), lr)


def learn_with(
    answer: Any, parts: training.Parts, batches: training.Batches
) -> training.Classifier:
    """Let `answer` move all the network's weights, as one vector."""
    model = training.network(parts)
    weights = list(model.parameters())

    def load(w: Array) -> None:
        pieces = np.split(w, np.cumsum([weight.size for weight in weights])[:-1])
        for weight, piece in zip(weights, pieces, strict=True):
            weight.data[...] = piece.reshape(weight.shape)

    def gradient(w: Array, batch: tuple[Tensor, Tensor]) -> Array:
        load(w)
        return _joined(minidl.grad(parts.loss(model(batch[0]), batch[1]), weights))

    load(answer(_joined(weights), gradient, batches, LEARNING_RATE))
    return model


def _joined(tensors: Any) -> Array:
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


DESCEND = Exercise(
    "descend",
    None,
    ["descend"],
    [
        Check(
            "the weights after a step for each batch",
            "Here gradient(w, batch) is w - batch. Each step goes against the gradient at the "
            "newest w.",
            {"steps": (1, 2, 3), "size": (1, 2, 3), "lr": (0.25, 0.1)},
            descent_input,
            descended,
            run,
        )
    ],
    lambda answer: {"learn": partial(learn_with, answer)},
)

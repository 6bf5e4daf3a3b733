"""The last exercise: a whole network, with its engine and its optimiser, in NumPy alone."""

import math
from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl import nn, optim
from minidl.core.kernels import Array
from minidl.core.tensor import Tensor
from minidl.course import training
from minidl.course.exercise import (
    ANYTHING,
    SIZES,
    Arguments,
    Check,
    Choices,
    Exercise,
    Impossible,
    Settings,
    one_of,
)
from minidl.nn import functional as F

LEARNING_RATE = 0.01
TRAINED_SHAPES = [(8, 1, 5, 5), (16, 8, 5, 5), (10, 16 * 4 * 4)]  # 28 pixels, then 12, then 4
CHOICES: Choices = {
    "convolutions": (0, 1, 2),
    **dict.fromkeys(["kernel", "batch", "channels", "filters"], SIZES),
    **dict.fromkeys(["height", "width"], (1, 2)),  # of the last feature maps
    "classes": (2, 3),
}


def network_input(settings: Settings) -> Arguments:
    """Images, labels, and each layer's weight and bias: `w0`, `b0`, `w1` and so on."""
    kernel, channels, batch = settings["kernel"], settings["channels"], settings["batch"]
    size = np.array([settings["height"], settings["width"]])
    shapes: list[tuple[int, ...]] = []
    for _ in range(settings["convolutions"]):
        shapes.append((settings["filters"], channels, kernel, kernel))
        size, channels = 2 * size + kernel - 1, settings["filters"]
    shapes.append((settings["classes"], channels * settings["height"] * settings["width"]))

    rng = np.random.default_rng(0)
    arguments = {
        "images": rng.normal(size=(batch, settings["channels"], *size)),
        "labels": np.arange(1, batch + 1) % settings["classes"],
    }
    for layer, shape in enumerate(shapes):
        arguments[f"w{layer}"] = _kaiming(rng, shape)
        arguments[f"b{layer}"] = rng.uniform(0.5, 1, shape[0])  # so that few ReLUs are off
    if "weight" in settings:  # the one whose result is compared, counted from the last
        if settings["weight"] >= 2 * len(shapes):
            raise Impossible
        arguments["of"] = list(arguments)[-1 - settings["weight"]]
    return arguments | {name: settings[name] for name in settings if name == "steps"}


def _kaiming(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)


class Reference:
    """What the learner is to write, made of minidl's parts."""

    def __init__(self, weights: list[Array], lr: float) -> None:
        self.parameters = [nn.Parameter(Tensor(weight)) for weight in weights]
        self.optimizer = optim.Adam(self.parameters, lr)

    @property
    def weights(self) -> list[Array]:
        return [parameter.numpy() for parameter in self.parameters]

    def forward(self, images: Array) -> Tensor:
        x, (*convolutions, weight, bias) = Tensor(images), self.parameters
        for pair in zip(convolutions[::2], convolutions[1::2], strict=True):
            x = F.relu(F.max_pool(F.conv(x, *pair), 2))
        return F.linear(x.flatten(1), weight, bias)

    def logits(self, images: Array) -> Array:
        return self.forward(images).numpy()

    def gradients(self, images: Array, labels: Array) -> list[Array]:
        loss = F.cross_entropy(self.forward(images), labels)
        return [grad.numpy() for grad in minidl.grad(loss, self.parameters)]

    def step(self, images: Array, labels: Array) -> None:
        self.optimizer.zero_grad()
        F.cross_entropy(self.forward(images), labels).backward()
        self.optimizer.step()


def _built(network: type, weights: dict[str, Array]) -> Any:
    """On copies, since a step may change its weights in place."""
    return network([weight.copy() for weight in weights.values()], LEARNING_RATE)


def run_logits(network: type, images: Array, labels: Array, **weights: Array) -> Any:
    return _built(network, weights).logits(images)


def run_gradients(network: type, images: Array, labels: Array, of: str, **weights: Array) -> Any:
    return one_of(_built(network, weights).gradients(images, labels), list(weights), of)


def run_steps(
    network: type, images: Array, labels: Array, steps: int, of: str, **weights: Array
) -> Any:
    model = _built(network, weights)
    for _ in range(steps):
        model.step(images, labels)
    return one_of(model.weights, list(weights), of)


def learn_with(network: type, _: training.Parts, batches: training.Batches) -> training.Classifier:
    """We only supply the first weights and the batches, as NumPy arrays."""
    rng = np.random.default_rng(0)
    weights = [x for shape in TRAINED_SHAPES for x in (_kaiming(rng, shape), np.zeros(shape[0]))]
    model = network([weight.astype(np.float32) for weight in weights], LEARNING_RATE)
    for images, labels in batches:
        model.step(images.numpy(), labels.numpy())
    return lambda images: Tensor(model.logits(images.numpy()))


def network_check(title: str, rule: str, run: Any, **choices: Any) -> Check:
    return Check(title, rule, {**CHOICES, **choices}, network_input, partial(run, Reference), run)


NETWORK = Exercise(
    "Network",
    [
        network_check(
            "the logits",
            "Each convolution has a 2x2 max pool and a ReLU behind it. The last layer is dense.",
            run_logits,
        ),
        network_check(
            "the gradients",
            "The search starts at the last layer, so look between this weight and the next.",
            run_gradients,
            weight=range(6),
        ),
        network_check(
            "the weights after Adam's steps",
            "Each weight has its own m and v, and they last from step to step, as t does.",
            run_steps,
            weight=range(6),
            steps=SIZES,
        ),
    ],
    lambda answer: {"learn": partial(learn_with, answer)},
    object,
    ["logits", "step"],
    forbidden=ANYTHING,
)

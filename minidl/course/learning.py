"""The exercises on a network's weights: how they start, how they move and how they are folded."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

import minidl
from minidl import nn, optim
from minidl.core.kernels import Array
from minidl.core.tensor import Tensor
from minidl.course import training
from minidl.course.exercise import (
    SIZES,
    Arguments,
    Check,
    Exercise,
    Mistake,
    Settings,
    counting,
    kind_of,
    one_of,
    scattered,
)
from minidl.course.ops import EPS

# Gradient descent


def descent_input(settings: Settings) -> Arguments:
    steps, size, lr = settings.values()
    batches = counting((steps, size)) ** 2
    return {"w": counting([size], start=10), "batches": batches, "lr": lr}


def descended(w: Array, batches: Array, lr: float) -> Array:
    return reduce(lambda w, batch: (1 - lr) * w + lr * batch, batches, w)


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

    load(answer(_joined(weights), gradient, batches, 0.2))
    return model


def _joined(tensors: Any) -> Array:
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


DESCEND = Exercise(
    "descend",
    [
        Check(
            "the weights after a step for each batch",
            "Here gradient(w, batch) is w - batch. Each step goes against the gradient at the "
            "newest w.",
            {"steps": (1, 2, 3), "size": (1, 2, 3), "lr": (0.25, 0.1)},
            descent_input,
            descended,
            lambda answer, w, batches, lr: answer(w, lambda w, batch: w - batch, iter(batches), lr),
        )
    ],
    lambda answer: {"learn": partial(learn_with, answer)},
)


# Initialisation


def run_kaiming(answer: Any, shape: tuple[int, ...]) -> Array:
    std = answer(shape)
    if not isinstance(std, float | np.floating):
        raise Mistake(f"It returned {kind_of(std)}, not a float.")
    return np.array(float(std))


def initialise_with(answer: Any, model: nn.Sequential) -> None:
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=float(answer(weight.shape)))


KAIMING = Exercise(
    "kaiming_std",
    [
        Check(
            "the standard deviation",
            "The variance is 2 / fan_in, and fan_in is the number of products in one output.",
            {"shape": [(3, 8), (5, 50), (4, 2, 1, 1), (4, 2, 3, 3), (6, 3, 2, 5), (2, 4, 3)]},
            dict,
            lambda shape: math.sqrt(2 / math.prod(shape[1:])),
            run_kaiming,
        )
    ],
    lambda answer: {"initialise": partial(initialise_with, answer)},
    forbidden=["_kaiming_std", "_fans"],
)


# Adam


def adam_input(settings: Settings) -> Arguments:
    grads = scattered(settings["steps"], settings["size"])
    return {"grads": grads, "lr": 0.1, "betas": settings["betas"], "eps": settings["eps"]}


def run_optimizer(optimizer_class: type, grads: Array, **settings: Any) -> Array:
    """A parameter that starts at zero, after one step for each row of `grads`."""
    parameter = nn.Parameter(minidl.zeros(grads.shape[1], dtype="float64"))
    optimizer = optimizer_class([parameter], **settings)
    for grad in grads:
        parameter.grad = Tensor(grad)
        optimizer.step()
    return parameter.numpy()


ADAM = Exercise(
    "MyAdam",
    [
        Check(
            "a parameter, from zero, after a step for each row of grads",
            "Both moments last from step to step, and each is divided by 1 - beta**t.",
            {
                "steps": SIZES,
                "size": SIZES,
                "betas": [(0.9, 0.999), (0.5, 0.8)],
                "eps": (1e-8, 0.1),
            },
            adam_input,
            partial(run_optimizer, optim.Adam),
            run_optimizer,
        )
    ],
    lambda answer: {"optimizer": partial(answer, betas=(0.9, 0.999), eps=1e-8)},
    optim.Optimizer,
    ["update"],
    forbidden=["update", "adam_step"],
)


# Folding BatchNorm into a convolution


def fold_input(settings: Settings) -> Arguments:
    filters = settings["filters"]
    weight = counting((filters, settings["channels"], 1, settings["width"]))
    names = enumerate(("bias", "mean", "var", "gamma", "beta"))
    return {"weight": weight} | {x: counting([filters], start=2 + i * i) for i, x in names}


def fold(
    weight: Array, bias: Array, mean: Array, var: Array, gamma: Array, beta: Array
) -> tuple[Array, Array]:
    factor = gamma / np.sqrt(var + EPS)
    return weight * factor[:, None, None, None], (bias - mean) * factor + beta


def run_fold(answer: Any, result: str, **arguments: Array) -> Any:
    return one_of(answer(*arguments.values()), ["weight", "bias"], result)


def fold_with(answer: Any, model: Any) -> None:
    """Replace the BatchNorm behind the second convolution by the learner's new weights."""
    conv, norm = model[3], model[4][0]
    tensors = conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias
    conv.weight.data, conv.bias.data = answer(*(x.numpy() for x in tensors))
    model[4][0] = nn.Identity()


FOLD = Exercise(
    "fold",
    [
        Check(
            f"the {name}",
            "Filter f is scaled by gamma[f] / sqrt(var[f] + 1e-5), and so is bias[f] - mean[f].",
            {"filters": SIZES, "channels": SIZES, "width": SIZES},
            fold_input,
            partial(run_fold, fold, name),
            partial(run_fold, result=name),
        )
        for name in ["weight", "bias"]
    ],
    lambda answer: {
        "activation": lambda channels: nn.Sequential(nn.BatchNorm2D(channels), nn.ReLU()),
        "finish": partial(fold_with, answer),
    },
)

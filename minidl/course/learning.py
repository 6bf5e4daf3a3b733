"""The exercises on what makes a network learn: the loss, the weights' scale and the optimiser."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl import nn, optim
from minidl.core.kernels import Array
from minidl.core.tensor import Tensor
from minidl.course import training
from minidl.course.exercise import (
    Arguments,
    Check,
    Exercise,
    Knobs,
    Mistake,
    Settings,
    counting,
    kind_of,
)
from minidl.course.ops import DTYPES, run_backward, run_forward
from minidl.nn import functional as F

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


EPS = 1e-5
SIZES = 1, 2, 3


def scattered(*shape: int, start: int = 1) -> Array:
    """Small numbers without a pattern, for where consecutive ones would cancel."""
    return np.round(3 * np.sin(counting(shape, "float64", start) ** 2), 1)


def op_checks(
    reference: Callable[..., Tensor],
    knobs: Knobs,
    build: Callable[[Settings], Arguments],
    rules: dict[str, str],
) -> list[Check]:
    """Checks of an Op against `reference`. `rules` has "forward", then each input's name."""

    def result(**inputs: Array) -> Array:
        return reference(*map(Tensor, inputs.values())).numpy()

    def gradient(position: int, grad: Array, **inputs: Array) -> Array:
        tensors = [Tensor(x, requires_grad=i == position) for i, x in enumerate(inputs.values())]
        total = (reference(*tensors) * grad).sum()
        return minidl.grad(total, [tensors[position]])[0].numpy()

    def with_grad(settings: Settings) -> Arguments:
        y = result(**(inputs := build(settings)))
        return {**inputs, "grad": counting(y.shape, y.dtype, start=10)}

    (_, forward_rule), *others = rules.items()
    checks = [Check("forward", forward_rule, knobs, build, result, run_forward)]
    for position, (name, rule) in enumerate(others):
        runs = partial(gradient, position), partial(run_backward, position=position)
        checks.append(Check(f"the gradient for {name}", rule, knobs, with_grad, *runs))
    return checks


# Chapter 8


def matmul_input(settings: Settings) -> Arguments:
    rows, inner, columns, dtype = settings.values()
    return {"x": counting((rows, inner), dtype, 2), "w": counting((inner, columns), dtype, 5)}


class MatMulLayer(nn.Linear):
    def __init__(self, op: type, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.op = op

    def forward(self, x: Any) -> Tensor:
        assert self.bias is not None
        return Tensor.apply(x, self.op(), self.weight.T) + self.bias


MATMUL = Exercise(
    "MatMul",
    minidl.Op,
    ["forward", "backward"],
    op_checks(
        minidl.matmul,
        {"rows": SIZES, "inner": SIZES, "columns": SIZES, "dtype": DTYPES},
        matmul_input,
        {
            "forward": "y[n, f] is the sum over k of x[n, k] * w[k, f].",
            "x": "x[n, k] was used in every y[n, f], times w[k, f].",
            "w": "w[k, f] was used in every y[n, f], times x[n, k].",
        },
    ),
    lambda op: {"classifier": partial(MatMulLayer, op)},
)


def loss_input(settings: Settings) -> Arguments:
    batch, classes, offset = settings.values()
    one_hot = np.eye(classes)[np.arange(batch) % classes]
    return {"logits": scattered(batch, classes) + offset, "one_hot": one_hot}


def loss_with(op: type, logits: Tensor, labels: Tensor) -> Tensor:
    return logits.apply(op(), minidl.eye(logits.shape[1])[labels])


CROSS_ENTROPY = Exercise(
    "CrossEntropy",
    minidl.Op,
    ["forward", "backward"],
    op_checks(
        F.cross_entropy,
        {"batch": SIZES, "classes": (2, 3, 4), "offset": (0, 1000, -1000)},
        loss_input,
        {
            "forward": "The loss is the mean over the rows of -log(softmax) at the true class.\n"
            "Subtract each row's maximum before exp.",
            "logits": "It is grad * (softmax - one_hot) / N.",
        },
    ),
    lambda op: {"loss": partial(loss_with, op)},
    borrowed=["cross_entropy", "log_softmax"],
)


# Chapter 9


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
    None,
    ["kaiming_std"],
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
    borrowed=["_kaiming_std", "_fans"],
)


# Chapter 10


def normalise(x: Tensor) -> Tensor:
    return (x - x.mean((0, 2, 3), keepdims=True)) / (x.var((0, 2, 3), keepdims=True) + EPS).sqrt()


class NormaliseLayer(nn.Module):
    def __init__(self, op: type, channels: int) -> None:
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x.apply(self.op()))


BATCH_NORM = Exercise(
    "Normalise",
    minidl.Op,
    ["forward", "backward"],
    op_checks(
        normalise,
        {"batch": (3, 4), "channels": SIZES, "height": SIZES, "width": SIZES},
        lambda settings: {"x": scattered(*settings.values())},
        {
            "forward": "Each channel's mean and variance are over the batch and all pixels.\n"
            "The variance divides by their number, and 1e-5 goes under the root.",
            "x": "The mean and the variance depend on x too, and each adds a term.",
        },
    ),
    lambda op: {"activation": partial(NormaliseLayer, op)},
    borrowed=["batch_norm"],
)


# Chapter 11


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
    optim.Optimizer,
    ["update"],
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
    borrowed=["update", "adam"],
)


# Chapter 12


def fold_input(settings: Settings) -> Arguments:
    filters = settings["filters"]
    weight = counting((filters, settings["channels"], 1, settings["width"]), "float64")
    names = enumerate(("bias", "mean", "var", "gamma", "beta"))
    return {"weight": weight} | {x: counting([filters], "float64", 2 + i * i) for i, x in names}


def folded(position: int, weight: Array, bias: Array, **norm: Array) -> Array:
    factor = norm["gamma"] / np.sqrt(norm["var"] + EPS)
    pair = weight * factor[:, None, None, None], (bias - norm["mean"]) * factor + norm["beta"]
    return pair[position]


def run_fold(position: int, answer: Any, **arguments: Array) -> Any:
    result = answer(*arguments.values())
    if not (isinstance(result, tuple) and len(result) == 2):
        raise Mistake(f"fold returned {kind_of(result)}, not the pair (weight, bias).")
    return result[position]


def fold_with(answer: Any, model: Any) -> None:
    """Replace the BatchNorm behind the second convolution by the learner's new weights."""
    conv, norm = model[3], model[4][0]
    tensors = conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias
    conv.weight.data, conv.bias.data = answer(*(x.numpy() for x in tensors))
    model[4][0] = nn.Identity()


FOLD = Exercise(
    "fold",
    None,
    ["fold"],
    [
        Check(
            f"the {name}",
            "Filter f is scaled by gamma[f] / sqrt(var[f] + 1e-5), and so is bias[f] - mean[f].",
            {"filters": SIZES, "channels": SIZES, "width": SIZES},
            fold_input,
            partial(folded, position),
            partial(run_fold, position),
        )
        for position, name in enumerate(["weight", "bias"])
    ],
    lambda answer: {
        "activation": lambda channels: nn.Sequential(nn.BatchNorm2D(channels), nn.ReLU()),
        "finish": partial(fold_with, answer),
    },
)

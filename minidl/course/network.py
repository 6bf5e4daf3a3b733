"""The last exercise: a whole network, with its engine and its optimiser, in NumPy alone."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl import nn, optim
from minidl.core import Array, Kernels, Tensor, sliding
from minidl.course import engine, exercise, ops
from minidl.course.exercise import SIZES, Arguments, Check, Choices, Exercise, Impossible, counting
from minidl.course.training import Batch, Classifier, Parts, Run
from minidl.nn import functional as F

CHOICES: Choices = {
    "convolutions": (0, 1, 2),
    **dict.fromkeys(["kernel", "batch", "channels", "filters"], SIZES),
    **dict.fromkeys(["height", "width"], (1, 2)),  # of the last feature maps
    "classes": (2, 3),
}


def network_input(**settings: Any) -> Arguments:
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
        "images": settings.get("scale", 1) * rng.normal(size=(batch, settings["channels"], *size)),
        "labels": np.arange(1, batch + 1) % settings["classes"],
    }
    for layer, shape in enumerate(shapes):
        arguments[f"w{layer}"] = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        arguments[f"b{layer}"] = rng.uniform(0.5, 1, shape[0])  # so that few ReLUs are off
    if "weight" in settings:  # the one whose result is compared, counted from the last
        if settings["weight"] >= 2 * len(shapes):
            raise Impossible
        arguments["of"] = list(arguments)[-1 - settings["weight"]]
    return arguments | {name: settings[name] for name in settings if name in ("steps", "lr")}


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


def _built(network: type, weights: dict[str, Array], lr: float = 0.01) -> Any:
    """On copies, since a step may change its weights in place."""
    return network([weight.copy() for weight in weights.values()], lr)


def run_logits(network: type, images: Array, labels: Array, **weights: Array) -> Any:
    return _built(network, weights).logits(images)


def run_gradients(network: type, images: Array, labels: Array, of: str, **weights: Array) -> Any:
    return exercise.one_of(_built(network, weights).gradients(images, labels), list(weights), of)


def run_steps(
    network: type, images: Array, labels: Array, steps: int, lr: float, of: str, **weights: Array
) -> Any:
    model = _built(network, weights, lr)
    for _ in range(steps):
        model.step(images, labels)
    return exercise.one_of(model.weights, list(weights), of)


def layers(_: Parts) -> nn.Sequential:
    """The learner's network in our layers, which give the first weights and draw the picture."""
    first, second = ([nn.Conv2D(*x, 5), nn.MaxPool2D(2), nn.ReLU()] for x in [(1, 8), (8, 16)])
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16 * 4 * 4, 10))
    for layer in model[0], model[3], model[7]:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return model


def learn_with(network: type, run: Run, batches: Iterable[Batch]) -> Classifier:
    """We only supply the first weights and the batches, as NumPy arrays."""
    ours = list(run.model.parameters())
    model = network([weight.numpy().copy() for weight in ours], 0.005)
    for images, labels in batches:
        model.step(images.numpy(), labels.numpy())
        for weight, learnt in zip(ours, model.weights, strict=True):
            weight.data[...] = learnt
        run.after_step()
    return lambda images: Tensor(model.logits(images.numpy()))


# The pieces. They are tried only once the whole has failed, as an answer may do without them.


def piece_input(name: str, **settings: Any) -> Arguments:
    N, C, filters, oH, oW, size, stride, scale = settings.values()
    size, stride = {"conv": (size, 1), "max_pool": (2, 2)}.get(name, (size, stride))
    x = scale * exercise.scattered(N, C, (oH - 1) * stride + size, (oW - 1) * stride + size)
    logits = scale * exercise.scattered(N, C + 1)
    bias, window = counting([filters]), {"size": size, "stride": stride}
    return {
        "im2col": {"x": x, **window},
        "col2im": {"cols": counting((N, C, size * size, oH, oW)), "shape": x.shape, **window},
        "conv": {"x": x, "weight": counting((filters, C, size, size), start=2), "bias": bias},
        "max_pool": {"x": x},
        "dense": {"x": x, "weight": counting((filters, x[0].size), start=2), "bias": bias},
        "cross_entropy": {"logits": logits, "labels": np.arange(N) % 2},
    }[name]


def call_piece(name: str, network: Any, *values: Any, **arguments: Any) -> Any:
    """Call the function `name` of the learner's file, if it has the prepared file's parameters."""
    values = *values, *arguments.values()
    try:
        inspect.signature(function := network.step.__globals__[name]).bind(*values)
    except (AttributeError, LookupError, TypeError) as error:
        raise Impossible from error
    return function(*values)


def run_op(name: str, network: Any, of: str = "", grad: Array = None, **inputs: Array) -> Any:
    """Like `ops.run_op`, for an op in the learner's file. Released files call a Value a Node."""
    vertex = "Node" if "Node" in network.step.__globals__ else "Value"
    values = [x if x.dtype.kind == "i" else call_piece(vertex, network, x) for x in inputs.values()]
    y = call_piece(name, network, *values)
    if of and len(y.inputs) != sum(x.dtype.kind == "f" for x in inputs.values()):
        raise Impossible  # the op is made of others
    return np.asarray(y.vjp(grad)[list(inputs).index(of)] if of else y.data)


def op_piece(name: str, reference: Any, *inputs: str) -> list[Check]:
    """The check of an op's result, and then those of its gradients for the `inputs`."""
    rules = {"forward": ""} | dict.fromkeys(inputs, ops.SUM_RULE)
    build, run = partial(piece_input, name), partial(run_op, name)
    checks = ops.op_checks(reference, PIECE_CHOICES, build, rules, run=run)
    return [replace(check, title=f"{name}, tried alone: {check.title}") for check in checks]


def window_piece(name: str, rule: str) -> Check:
    """The check of im2col or col2im."""

    def expected(size: int, stride: int, **arrays: Any) -> Array:
        image_size = np.shape(arrays["x"])[2:] if "x" in arrays else arrays["shape"][2:]
        window = sliding(name, image_size, size, stride, 0, 1)
        return getattr(Kernels(), name)(next(iter(arrays.values())), window)

    build, run = partial(piece_input, name), partial(call_piece, name)
    return Check(f"{name}, tried alone", rule, PIECE_CHOICES, build, expected, run)


PIECE_CHOICES: Choices = {
    **dict.fromkeys(["batch", "channels", "filters", "height", "width", "size", "stride"], (1, 2)),
    "scale": (1, 0, 1000),  # 0 makes ties
}
OPS = [
    op_piece("dense", lambda x, *weights: F.linear(x.flatten(1), *weights), "x", "weight", "bias"),
    op_piece("max_pool", partial(F.max_pool, kernel_size=2), "x"),
    op_piece("conv", F.conv, "x", "weight", "bias"),
]
FORWARD_PIECES = [
    window_piece("im2col", "Along each axis, offset k of window o lies on o * stride + k."),
    *(checks[0] for checks in OPS),
]
BACKWARD_PIECES = [
    op_piece("cross_entropy", F.cross_entropy, "logits")[1],
    window_piece("col2im", "Where windows overlap, values add: with += and not with =."),
    *(check for checks in OPS for check in checks[1:]),
    replace(
        engine.graph_check("backpropagate, tried alone", engine.RULE),
        actual=lambda network, **x: engine.run(partial(call_piece, "backpropagate", network), **x),
    ),
]


def network_check(title: str, rule: str, run: Any, pieces: list[Check], **choices: Any) -> Check:
    expected = partial(run, Reference)
    return Check(title, rule, {**CHOICES, **choices}, network_input, expected, run, suspects=pieces)


NETWORK = Exercise(
    "Network",
    [
        network_check(
            "the logits",
            "Each convolution has a 2x2 max pool and a ReLU behind it. The last layer is dense.",
            run_logits,
            FORWARD_PIECES,
        ),
        network_check(
            "the gradients",
            "The search starts at the last layer, so look between this weight and the next.",
            run_gradients,
            BACKWARD_PIECES,
            weight=range(6),
            scale=PIECE_CHOICES["scale"],
        ),
        network_check(
            "the weights after Adam's steps",
            "Each weight changes in place, and has its own m and v. They last from step to step,\n"
            "as t does. eps is added after the root.",
            run_steps,
            [],
            weight=range(6),
            steps=(1, 2, 4),
            lr=(0.01, 0.2),
            scale=(1, 1e-7),  # so that eps matters
        ),
    ],
    lambda answer: {"network": layers, "learn": partial(learn_with, answer)},
    object,
    ["logits", "step"],
    forbidden=exercise.ANYTHING,
)

"""The exercises on what makes a network learn and generalise. Most answers are functions."""

import math
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.random import default_rng

import minidl
from minidl import nn, optim
from minidl.core import Array, Tensor
from minidl.course import exercise
from minidl.course.exercise import DTYPES, SIZES, Arguments, Check, Exercise, Mistake
from minidl.course.ops import EPS, EPS_HINT, gradient_for, op_checks, run_on_tape, tensor_from
from minidl.course.pictures import Picture
from minidl.course.training import Batch, Classifier, FunctionLayer, Parts, Run, network
from minidl.nn import functional as F


def run_for_number(answer: Any, **arguments: Any) -> Array:
    result = answer(*arguments.values())
    if not isinstance(result, int | float | np.number | np.ndarray | Tensor) or np.ndim(result):
        raise exercise.refusal(result, "a number")
    return np.array(float(result))


# Gradient descent


def descent_input(steps: int, size: int, lr: float) -> Arguments:
    return {
        "w": exercise.counting([size], start=10),
        "batches": exercise.counting((steps, size)) ** 2,
        "lr": lr,
    }


def descended(w: Array, batches: Array, lr: float) -> Array:
    return reduce(lambda w, batch: (1 - lr) * w + lr * batch, batches, w)


def learn_with(answer: Any, run: Run, batches: Iterable[Batch]) -> Classifier:
    """Let `answer` move all the network's weights, as one vector."""
    weights = list(run.model.parameters())

    def load(w: Array) -> None:
        pieces = np.split(w, np.cumsum([weight.size for weight in weights])[:-1])
        for weight, piece in zip(weights, pieces, strict=True):
            weight.data[...] = piece.reshape(weight.shape)

    def gradient(w: Array, batch: tuple[Tensor, Tensor]) -> Array:
        load(w)
        run.after_step()
        return _joined(minidl.grad(F.cross_entropy(run.model(batch[0]), batch[1]), weights))

    load(answer(_joined(weights), gradient, batches, 0.2))
    return run.model


def _joined(tensors: Any) -> Array:
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


DESCEND = Exercise(
    "descend",
    [
        Check(
            "the weights after a step for each batch",
            "Here gradient(w, batch) is w - batch. Each step goes against the gradient at the "
            "newest w.",
            {"steps": SIZES, "size": SIZES, "lr": (0.25, 0.1)},
            descent_input,
            descended,
            lambda answer, w, batches, lr: answer(w, lambda w, batch: w - batch, iter(batches), lr),
            hints={"steps": "The first step is right."},
        )
    ],
    lambda answer: {"learn": partial(learn_with, answer)},
)


# Receptive fields


def layers_input(**settings: int) -> Arguments:
    sizes = list(settings.values())
    layers = [layer for layer in zip(sizes[::2], sizes[1::2], strict=True) if layer != (1, 1)]
    return {"layers": layers or [(1, 1)]}


def field_of(layers: list[tuple[int, int]]) -> float:
    """From the last layer back: a row of windows covers one kernel, and a stride for each more."""
    return reduce(lambda size, layer: layer[0] + (size - 1) * layer[1], reversed(layers), 1.0)


def draw_fields(answer: Any, picture: Picture, digit: Array) -> None:
    sides = [int(answer([(5, 2), (2, 2), (3, 1)][:depth])) for depth in SIZES]
    # All three squares start at pixel (6, 6), as the middle value of the last maps does.
    seen = np.stack([digit[0] / 6] * len(sides))
    for image, side in zip(seen, sides, strict=True):
        image[6 : 6 + side, 6 : 6 + side] = digit[0, 6 : 6 + side, 6 : 6 + side] + 0.4
    title = "What one value sees after the first convolution, the pool and the second, by your code"
    picture.maps(title, seen, [f"{side} x {side}" for side in sides])


RECEPTIVE_FIELD = Exercise(
    "receptive_field",
    [
        Check(
            "the side of the receptive field",
            "Each layer adds kernel - 1 jumps. A jump is the product of the strides before it.",
            {f"{size} {i}": (1, 2, 3, 5) for i in range(5) for size in ("kernel", "stride")},
            layers_input,
            field_of,
            run_for_number,
        )
    ],
    lambda answer: {"illustrate": partial(draw_fields, answer), "caption": "for the picture"},
)


# Initialisation


def initialised(answer: Any, parts: Parts) -> nn.Sequential:
    model = network(parts)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=float(answer(weight.shape)))
    return model


KAIMING = Exercise(
    "kaiming_std",
    [
        Check(
            "the standard deviation",
            "The variance is 2 / fan_in, and fan_in is the number of products in one output.",
            {"layer": [(3, 8), (5, 50)], "kernel": [(), (1, 1), (3, 3), (2, 5), (3,), (2, 3, 4)]},
            lambda layer, kernel: {"shape": layer + kernel},
            lambda shape: math.sqrt(2 / math.prod(shape[1:])),
            run_for_number,
            hints={"kernel": "It is right for a dense layer. Each cell of a kernel counts too."},
        )
    ],
    lambda answer: {"network": partial(initialised, answer)},
    forbidden=["_kaiming_std", "_fans"],
)


# Adam


def adam_input(steps: int, parameters: int, size: int, **settings: Any) -> Arguments:
    return {"grads": exercise.scattered(steps, parameters, size), **settings}


def run_optimizer(optimizer_class: type, grads: Array, **settings: Any) -> Array:
    """Parameters that start at zero, after their steps. `grads` is `(steps, parameters, size)`."""
    parameters = [nn.Parameter(Tensor(np.zeros_like(grad))) for grad in grads[0]]
    optimizer = optimizer_class(parameters, **settings)
    for step in grads:
        for parameter, grad in zip(parameters, step, strict=True):
            parameter.grad = Tensor.wrap(grad)
        optimizer.step()
    return np.stack([parameter.numpy() for parameter in parameters])


ADAM = Exercise(
    "MyAdam",
    [
        Check(
            "a parameter, from zero, after a step for each row of grads",
            "Both moments last from step to step, and each is divided by 1 - beta**t.",
            dict.fromkeys(["steps", "parameters", "size"], SIZES)
            | {"lr": (0.1, 0.5), "betas": [(0.9, 0.999), (0.5, 0.8)], "eps": (1e-8, 0.1)},
            adam_input,
            partial(run_optimizer, optim.Adam),
            run_optimizer,
            hints={
                "steps": "The first step is right. Do the buffers keep m and v, uncorrected?",
                "parameters": "One parameter alone is right. Each has its own m, v and t.",
                "eps": "It is right while eps is tiny. That is added after the root of v_hat.",
            },
        )
    ],
    lambda answer: {"optimizer": partial(answer, betas=(0.9, 0.999), eps=1e-8)},
    optim.Optimizer,
    ["update"],
    forbidden=["update", "adam_step"],
)


# Dropout and augmentation

OVERFITTING = {"digits": 300, "epochs": 60}


def run_dropout(answer: Any, p: float, shape: tuple[int, ...]) -> Array:
    """The factor for the kept elements, once chance and the gradient are found right."""
    x, rng = Tensor(exercise.scattered(*shape) + 0.05, requires_grad=True), default_rng(0)
    results = [tensor_from(answer(x, p, True, rng)) for _ in range(2)]
    factors = np.stack([y.numpy() / x.numpy() for y in results])  # (call, *shape)
    is_dropped = factors == 0
    if abs(is_dropped.mean() - p) > 0.02:  # which is seven standard deviations, or more
        raise Mistake(f"It dropped {is_dropped.mean():.0%} of the elements, and not {p:.0%}.")
    for axis in range(factors.ndim):
        if abs((is_dropped & np.roll(is_dropped, 1, axis)).mean() - p * p) > 0.03:
            same = f"neighbours along axis {axis - 1}" if axis else "two calls"
            raise Mistake(f"The draws of {same} are not independent. Each element needs a new one.")
    if not np.allclose(gradient_for(x, results[0]), factors[0], rtol=1e-4):
        raise Mistake("The gradient is not grad times the same mask. Multiply the Tensor x itself.")
    kept = factors[~is_dropped]
    return np.array(kept[abs(kept - 1 / (1 - p)).argmax()], float)


def classifier_with_dropout(answer: Any, inputs: int, outputs: int) -> nn.Module:
    rng = default_rng(0)
    layer: nn.Module = FunctionLayer(lambda x: answer(x, 0.75, layer.training, rng))
    return nn.Sequential(layer, nn.Linear(inputs, outputs))


def draw_dropped(answer: Any, picture: Picture, digit: Array) -> None:
    dropped = answer(Tensor(np.stack([digit] * 8)), 0.75, True, default_rng(0))
    picture.maps("Your dropout on the pixels (the CNN has it before its last layer)", dropped)


DROPOUT = Exercise(
    "dropout",
    [
        Check(
            "evaluation",
            "When training is False, the result is x as it is.",
            {"p": (0.25, 0.9), "size": (1, 50)},
            lambda p, size: {"x": exercise.scattered(size), "p": p},
            lambda x, p: x,
            lambda answer, x, p: run_on_tape(lambda x: answer(x, p, False, default_rng(0)), x=x),
        ),
        Check(
            "training",
            "That is the factor for the elements that are kept. 1 / (1 - p) keeps the mean.",
            {"p": (0.25, 0.9, 0.0), "shape": [(20_000,), (200, 100), (12, 12, 12, 12)]},
            dict,
            lambda p, shape: 1 / (1 - p),
            run_dropout,
        ),
    ],
    lambda answer: {
        **OVERFITTING,
        "without": OVERFITTING,
        "classifier": partial(classifier_with_dropout, answer),
        "illustrate": partial(draw_dropped, answer),
    },
    forbidden=["dropout", "dropout_mask"],
)


def shift_input(down: int, right: int, batch: int, dtype: str, **sizes: int) -> Arguments:
    shape = batch, sizes["channels"], abs(down) + sizes["height"], abs(right) + sizes["width"]
    moves = np.array([(down, right), (0, 0), (-down, -right)])
    return {"images": exercise.counting(shape, dtype), "moves": moves[:batch]}


def shift(images: Array, moves: Array) -> Array:
    H, W = images.shape[2:]
    padded = np.pad(images, [(0, 0), (0, 0), (H, H), (W, W)])
    corners = zip(padded, H - moves[:, 0], W - moves[:, 1], strict=True)
    return np.stack([image[:, top : top + H, left : left + W] for image, top, left in corners])


def shifted_by(answer: Any, images: Any) -> Tensor:
    moves = minidl.randint(5, (len(images), 2)).numpy() - 2
    return Tensor(answer(np.array(images), moves))


SHIFT = Exercise(
    "shift",
    [
        Check(
            "the shifted images",
            "The pixel at (i, j) goes to (i + down, j + right), or is lost. What comes in is 0.",
            dict.fromkeys(["down", "right"], (0, 1, -1, 3, -3))
            | {**dict.fromkeys(["batch", "channels", "height", "width"], SIZES), "dtype": DTYPES},
            shift_input,
            shift,
            lambda answer, images, moves: answer(images, moves),
            hints={"batch": "One image alone is right. Each has a move of its own."},
        )
    ],
    lambda answer: {
        **OVERFITTING,
        "without": OVERFITTING,
        "augment": partial(shifted_by, answer),
        "illustrate": lambda picture, digit: picture.maps(
            "The digit in eight epochs, as your code shifts it", shifted_by(answer, [digit] * 8)
        ),
    },
)


# Residual connections


def with_factors(residual: Any, x: Tensor, first: Tensor, second: Tensor) -> Any:
    return residual(x, lambda x: first * x, lambda x: second * x)


def residual_input(x: int, first: float, second: float, shape: tuple[int, ...]) -> Arguments:
    return {"x": x * exercise.counting(shape), "first": np.array(first), "second": np.array(second)}


def deep_parts(block: Any) -> dict[str, Any]:
    """Ten blocks of dense layers, since as many convolutions would take minutes in a browser."""

    def classifier(inputs: int, outputs: int) -> nn.Module:
        layers = [nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1D(32)) for _ in range(20)]
        for layer in layers[1::2]:  # each branch starts small, so that the sums do not grow
            nn.init.constant_(layer[1].weight, 0.2)
        blocks = [FunctionLayer(block, *layers[i : i + 2]) for i in range(0, 20, 2)]
        return nn.Sequential(nn.Linear(inputs, 32), *blocks, nn.Linear(32, outputs))

    return {"classifier": classifier, "lr": 0.003}


PLAIN = deep_parts(lambda x, first, second: F.relu(second(F.relu(first(x)))))
RESIDUAL = Exercise(
    "residual",
    op_checks(
        lambda x, first, second: F.relu(x + second * F.relu(first * x)),
        {"x": (2, -3), "first": (5.0, -2.0), "second": (7.0, -0.1, -4.0)}
        | {"shape": [(1,), (2, 3), (2, 2, 2, 2)]},
        residual_input,
        {
            "forward": "Each layer here multiplies by its number. The result is\n"
            "relu(x + second(relu(first(x)))): the last ReLU comes after the addition.",
            "x": "It comes back along the skip and along the branch, if both stay Tensors.",
        },
        run=lambda answer, **arguments: run_on_tape(partial(with_factors, answer), **arguments),
    ),
    lambda answer: {**deep_parts(answer), "without": PLAIN},
)


# Folding BatchNorm into a convolution


def fold_input(scale: float, **sizes: int) -> Arguments:
    names = enumerate(("bias", "mean", "var", "gamma", "beta"))
    others = {name: exercise.counting([sizes["filters"]], start=2 + i * i) for i, name in names}
    return {"weight": exercise.counting([*sizes.values()]), **others, "var": scale * others["var"]}


def fold(
    weight: Array, bias: Array, mean: Array, var: Array, gamma: Array, beta: Array
) -> tuple[Array, Array]:
    factor = gamma / np.sqrt(var + EPS)
    return weight * factor[:, None, None, None], (bias - mean) * factor + beta


def run_fold(answer: Any, result: str, **arguments: Array) -> Any:
    return exercise.one_of(answer(*arguments.values()), ["weight", "bias"], result)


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
            dict.fromkeys(["filters", "channels", "height", "width"], SIZES) | {"scale": (1, 1e-4)},
            fold_input,
            partial(run_fold, fold, name),
            partial(run_fold, result=name),
            hints={"scale": EPS_HINT},
        )
        for name in ["weight", "bias"]
    ],
    lambda answer: {
        "activation": lambda channels: nn.Sequential(nn.BatchNorm2D(channels), nn.ReLU()),
        "finish": partial(fold_with, answer),
    },
)

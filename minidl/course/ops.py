"""The exercises in which the learner writes an Op, which is compared with one made of ours."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl import nn
from minidl.core.checks import saved_values
from minidl.core.kernels import Array
from minidl.core.shapes import Shape
from minidl.core.tensor import Tensor
from minidl.course.exercise import (
    DTYPES,
    SIZES,
    Arguments,
    Check,
    Choices,
    Exercise,
    Mistake,
    Settings,
    counting,
    kind_of,
    scattered,
)
from minidl.course.training import FunctionLayer
from minidl.nn import functional as F

EPS = 1e-5


def run_op(op: type, of: str = "", grad: Array = None, **inputs: Array) -> Array:
    """The op's result, or its gradient `of` an input just as it returns it, before any sums."""
    tensors = [Tensor.wrap(array) for array in inputs.values()]
    for tensor in tensors:
        tensor.requires_grad = bool(of)
    y = op()(*tensors)
    if not of:
        return y.data
    with minidl.no_grad():
        grads = y.record.op.backward(Tensor.wrap(grad), *saved_values(y.record))
        grads = grads if isinstance(grads, tuple | list) else [grads]
        if len(grads) != len(inputs):
            raise Mistake(f"backward must return one gradient for each of: {', '.join(inputs)}.")
        result = grads[list(inputs).index(of)]
        result = result() if callable(result) else result
    if not isinstance(result, Tensor):
        raise Mistake(
            f"backward returned {kind_of(result)}, not a Tensor. "
            "Compute with the Tensors that it is handed, and return the result."
        )
    return result.data


def run_on_tape(function: Any, of: str = "", grad: Array = None, **inputs: Array) -> Array:
    """The same for a function of Tensors, whose gradient the tape finds."""
    tensors = {name: Tensor(x, requires_grad=name == of) for name, x in inputs.items()}
    y = function(*tensors.values())
    return minidl.grad((y * grad).sum(), [tensors[of]])[0].data if of else y.data


def op_checks(
    reference: Callable[..., Tensor],
    choices: Choices,
    build: Callable[[Settings], Arguments],
    rules: dict[str, str],
    title: str = "the gradient for {}",
) -> list[Check]:
    """The checks of an Op against `reference`. `rules` has "forward", then each input's name."""
    expected = partial(run_on_tape, reference)

    def with_grad(settings: Settings) -> Arguments:
        """The incoming gradient holds no 1, which would hide that it was not used."""
        y = expected(**(inputs := build(settings)))
        return {**inputs, "grad": counting(y.shape, y.dtype, start=10)}

    checks = [Check("forward", rules["forward"], choices, build, expected, run_op)]
    for name in list(rules)[1:]:
        runs = partial(expected, of=name), partial(run_op, of=name)
        checks.append(Check(title.format(name), rules[name], choices, with_grad, *runs))
    return checks


def op_exercise(
    name: str, checks: list[Check], parts: Callable[[Any], Any], forbidden: Sequence[str] = ()
) -> Exercise:
    return Exercise(name, checks, parts, minidl.Op, ["forward", "backward"], forbidden)


# Softsign


def softsign_input(settings: Settings) -> Arguments:
    first, shape, dtype = settings.values()
    return {"x": first - 2 * counting(shape, dtype, start=0)}


def run_twice_backward(op: type, x: Array) -> Array:
    leaf = Tensor(x, requires_grad=True)
    (first,) = minidl.grad(leaf.apply(op()).sum(), [leaf], create_graph=True)
    return minidl.grad(first.sum(), [leaf])[0].data if first.requires_grad else np.zeros_like(x)


SOFTSIGN_CHOICES: Choices = {
    "first": (3, -3, 0, 0.25, -100),
    "shape": ((1,), (2,), (2, 3), (2, 1, 3, 3)),
    "dtype": DTYPES,
}
SOFTSIGN = op_exercise(
    "Softsign",
    [
        *op_checks(
            lambda x: x / (1 + abs(x)),
            SOFTSIGN_CHOICES,
            softsign_input,
            {
                "forward": "The result is x / (1 + |x|), in the dtype of x.",
                "x": "The gradient that goes out is the one that came in, times the derivative "
                "at x.",
            },
            title="backward",
        ),
        Check(
            "the second derivative",
            "backward has left the tape, so it has no derivative of its own. NumPy's functions\n"
            "and .data give plain arrays: compute with Tensors alone, as in abs(x).",
            {**SOFTSIGN_CHOICES, "first": (3, -3, 0.25)},  # not at the kink
            softsign_input,
            lambda x: -2 * np.sign(x) / (1 + abs(x)) ** 3,
            run_twice_backward,
        ),
    ],
    lambda op: {"activation": lambda channels: FunctionLayer(lambda x: op()(x))},
)


# A gain that is broadcast


def broadcastable_pairs() -> list[tuple[Shape, Shape]]:
    """Every pair of small shapes that broadcast together, the smallest first."""
    shapes = [shape for rank in range(5) for shape in itertools.product(SIZES, repeat=rank)]
    small = [shape for shape in shapes if math.prod(shape) <= 12]
    pairs = [
        (a, b)
        for b, a in itertools.product(small, small)  # among equals, the gain is the smaller
        if all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))
    ]
    return sorted(pairs, key=lambda pair: sum(math.prod(shape) + len(shape) for shape in pair))


def scale_input(settings: Settings) -> Arguments:
    (x_shape, gain_shape), dtype = settings.values()
    return {"x": counting(x_shape, dtype, start=2), "gain": counting(gain_shape, dtype, start=5)}


def relu_and_gain(op: type, channels: int) -> nn.Module:
    return FunctionLayer(lambda x, gain: op()(F.relu(x), gain), minidl.ones((channels, 1, 1)))


SUM_RULE = "A gradient has its input's shape. An element used in many places gets their sum."
SCALE = op_exercise(
    "Scale",
    op_checks(
        Tensor.__mul__,
        {"shapes": broadcastable_pairs(), "dtype": DTYPES},
        scale_input,
        {"forward": "The result is x * gain.", "gain": SUM_RULE, "x": SUM_RULE},
    ),
    lambda op: {"activation": partial(relu_and_gain, op)},
)


# The matrix product


def matmul_input(settings: Settings) -> Arguments:
    rows, inner, columns, dtype = settings.values()
    return {"x": counting((rows, inner), dtype, 2), "w": counting((inner, columns), dtype, 5)}


def dense_layer(op: type, inputs: int, outputs: int) -> nn.Module:
    weights = nn.Linear(inputs, outputs).parameters()
    return FunctionLayer(lambda x, weight, bias: op()(x, weight.T) + bias, *weights)


MATMUL = op_exercise(
    "MatMul",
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
    lambda op: {"classifier": partial(dense_layer, op)},
)


# Softmax with cross-entropy


def loss_input(settings: Settings) -> Arguments:
    batch, classes, offset = settings.values()
    one_hot = np.eye(classes)[np.arange(batch) % classes]
    return {"logits": scattered(batch, classes) + offset, "one_hot": one_hot}


CROSS_ENTROPY = op_exercise(
    "CrossEntropy",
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
    lambda op: {"loss": lambda logits, labels: op()(logits, minidl.eye(10)[labels])},
    forbidden=["cross_entropy", "cross_entropy_grad", "log_softmax"],
)


# BatchNorm


def normalise(x: Tensor) -> Tensor:
    return (x - x.mean((0, 2, 3), keepdims=True)) / (x.var((0, 2, 3), keepdims=True) + EPS).sqrt()


BATCH_NORM = op_exercise(
    "Normalise",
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
    lambda op: {"activation": lambda channels: FunctionLayer(lambda x: F.relu(op()(x)))},
    forbidden=["batch_norm", "batch_norm_grad"],
)

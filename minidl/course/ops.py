"""The exercises in which the learner writes an Op, which is compared with one made of ours."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl import nn
from minidl.core import Array, Shape, Tensor
from minidl.core.checks import saved_values
from minidl.course import exercise
from minidl.course.exercise import DTYPES, SIZES, Arguments, Check, Choices, Exercise, Mistake
from minidl.course.training import FunctionLayer
from minidl.nn import functional as F

EPS = 1e-5
EPS_HINT = "It is right while the variance is large. Is EPS added to it, under the root?"


def run_op(op: type, of: str = "", grad: Array = None, **inputs: Array) -> Array:
    """The op's result, or its gradient `of` an input just as it returns it, before any sums."""
    y = op()(*(Tensor(x, requires_grad=True) if of else Tensor.wrap(x) for x in inputs.values()))
    if not of:
        return y.data
    with minidl.no_grad():
        grads = y.record.op.backward(Tensor.wrap(grad), *saved_values(y.record))
        grads = grads if isinstance(grads, tuple | list) else [grads]
        if len(grads) != len(inputs):
            raise Mistake(f"backward must return one gradient for each of: {', '.join(inputs)}.")
        result = grads[list(inputs).index(of)]
        return tensor_from(result() if callable(result) else result).data


def run_on_tape(function: Any, of: str = "", grad: Array = None, **inputs: Array) -> Array:
    """The same for a function of Tensors, whose gradient the tape finds."""
    leaf = Tensor(inputs[of], requires_grad=True) if of else None
    y = tensor_from(function(*(leaf if x == of else Tensor.wrap(inputs[x]) for x in inputs)))
    return y.data if leaf is None else gradient_for(leaf, y * grad)


def gradient_for(leaf: Tensor, y: Tensor) -> Array:
    """That of the sum of `y`. It is zero if `y` has left the tape."""
    return minidl.grad((y + 0 * leaf.sum()).sum(), [leaf])[0].data


def tensor_from(result: Any) -> Tensor:
    if not isinstance(result, Tensor):
        raise exercise.refusal(result, "a Tensor. Compute with the Tensors that it is handed")
    return result


def op_checks(
    reference: Callable[..., Tensor],
    choices: Choices,
    build: Callable[..., Arguments],
    rules: dict[str, str],
    title: str = "the gradient for {}",
    run: Callable[..., Any] = run_op,
    **options: Any,
) -> list[Check]:
    """The checks of an Op against `reference`. `rules` has "forward", then each input's name."""
    expected = partial(run_on_tape, reference)

    def with_grad(**settings: Any) -> Arguments:
        """The incoming gradient holds no 1, which would hide that it was not used."""
        y = expected(**(inputs := build(**settings)))
        return {**inputs, "grad": exercise.counting(y.shape, y.dtype, start=10)}

    checks = [Check("forward", rules["forward"], choices, build, expected, run, **options)]
    for name in list(rules)[1:]:
        runs = partial(expected, of=name), partial(run, of=name)
        checks.append(Check(title.format(name), rules[name], choices, with_grad, *runs, **options))
    return checks


def op_exercise(
    name: str, checks: list[Check], parts: Callable[[Any], Any], forbidden: Sequence[str] = ()
) -> Exercise:
    return Exercise(name, checks, parts, minidl.Op, ["forward", "backward"], forbidden)


def factors(first: int, dtype: str, **shapes: Shape) -> Arguments:
    """The two inputs of a product. They count up from different numbers, so that a swap shows."""
    starts = dict(zip(shapes, (first, first + 3), strict=True))
    return {name: exercise.counting(shapes[name], dtype, starts[name]) for name in shapes}


# Softsign

SOFTSIGN = op_exercise(
    "Softsign",
    op_checks(
        lambda x: x / (1 + abs(x)),
        {"first": (3, -3, 0, 0.25, -100), "shape": [(1,), (2,), (2, 1, 3, 3)], "dtype": DTYPES},
        lambda first, shape, dtype: {"x": first - 2 * exercise.counting(shape, dtype, start=0)},
        {
            "forward": "The result is x / (1 + |x|), in the dtype of x.",
            "x": "The gradient that goes out is the one that came in, times the derivative at x.",
        },
        title="backward",
    ),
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


def relu_and_gain(op: type, channels: int) -> nn.Module:
    gain = nn.Parameter(minidl.ones((channels, 1, 1)))
    return FunctionLayer(lambda x, gain: op()(F.relu(x), gain), gain)


SUM_RULE = "A gradient has its input's shape. An element used in many places gets their sum."
SCALE = op_exercise(
    "Scale",
    op_checks(
        Tensor.__mul__,
        {"shapes": broadcastable_pairs(), "first": (2, -3), "dtype": DTYPES},
        lambda shapes, **rest: factors(x=shapes[0], gain=shapes[1], **rest),
        {"forward": "The result is x * gain.", "gain": SUM_RULE, "x": SUM_RULE},
    ),
    lambda op: {"activation": partial(relu_and_gain, op)},
    forbidden=["unbroadcast"],
)


# The matrix product


def dense_layer(op: type, inputs: int, outputs: int) -> nn.Module:
    weights = nn.Linear(inputs, outputs).parameters()
    return FunctionLayer(lambda x, weight, bias: op()(x, weight.T) + bias, *weights)


MATMUL = op_exercise(
    "MatMul",
    op_checks(
        minidl.matmul,
        {"rows": SIZES, "inner": SIZES, "columns": SIZES, "first": (2, -4), "dtype": DTYPES},
        lambda rows, inner, columns, **rest: factors(x=(rows, inner), w=(inner, columns), **rest),
        {
            "forward": "y[n, f] is the sum over k of x[n, k] * w[k, f].",
            "x": "x[n, k] was used in every y[n, f], times w[k, f].",
            "w": "w[k, f] was used in every y[n, f], times x[n, k].",
        },
    ),
    lambda op: {"classifier": partial(dense_layer, op)},
)


# Softmax with cross-entropy


def loss_input(batch: int, classes: int, offset: int, row_gap: int, class_gap: int) -> Arguments:
    rows, columns = np.indices((batch, classes))
    logits = exercise.scattered(batch, classes) + offset + row_gap * rows + class_gap * columns
    return {"logits": logits, "one_hot": np.eye(classes)[np.arange(batch) % classes]}


LOSS_CHOICES: dict[str, Any] = {"batch": SIZES, "classes": (2, 3, 4)}
LOSS_CHOICES |= dict.fromkeys(["offset", "row_gap", "class_gap"], (0, 1000, -1000))
CROSS_ENTROPY = op_exercise(
    "CrossEntropy",
    op_checks(
        F.cross_entropy,
        LOSS_CHOICES,
        loss_input,
        {
            "forward": "The loss is the mean over the rows of -log(softmax) at the true class.",
            "logits": "It is grad * (softmax - one_hot) / N.",
        },
        hints={
            "offset": "It is right on small logits. Subtract each row's maximum before exp.",
            "row_gap": "It is right while the rows are alike. Each row needs its own maximum.",
            "class_gap": "It is right while a row's logits are close. Is it their maximum that you "
            "subtract? A probability can then still be 0, so the loss is log(S) - z[t].",
        },
    ),
    lambda op: {"loss": lambda logits, labels: op()(logits, minidl.eye(10)[labels])},
    forbidden=["cross_entropy", "cross_entropy_grad", "log_softmax"],
)


# BatchNorm

BATCH_NORM = op_exercise(
    "Normalise",
    op_checks(
        partial(F.batch_norm, running_mean=None, running_var=None, training=True, eps=EPS),
        {"batch": (3, 4), "channels": SIZES, "height": SIZES, "width": SIZES, "scale": (1, 0.01)},
        lambda scale, **shape: {"x": scale * exercise.scattered(*shape.values())},
        {
            "forward": "Each channel's mean and variance are over the batch and all pixels.\n"
            "The variance divides by their number, and 1e-5 goes under the root.",
            "x": "The mean and the variance depend on x too, and each adds a term.",
        },
        hints={"scale": EPS_HINT},
    ),
    lambda op: {"activation": lambda channels: FunctionLayer(lambda x: F.relu(op()(x)))},
    forbidden=["batch_norm", "batch_norm_grad"],
)

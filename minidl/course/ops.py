"""The exercises in which the learner writes an Op."""

import functools
import itertools
import math
from typing import Any

import numpy as np

import minidl
from minidl import nn
from minidl.core.kernels import Array
from minidl.core.tensor import Tensor
from minidl.core.window import Shape
from minidl.course.exercise import Arguments, Check, Exercise, Mistake, Settings, counting, kind_of

DTYPES = ("float32", "float64")


def run_forward(op: type, **inputs: Array) -> Array:
    first, *others = map(Tensor.wrap, inputs.values())
    return first.apply(op(), *others).data


def run_backward(op: type, position: int, grad: Array, **inputs: Array) -> Array:
    """The gradient for one input just as the op returns it, before the tape sums any axes."""
    tensors = [Tensor.wrap(array) for array in inputs.values()]
    for tensor in tensors:
        tensor.requires_grad = True
    record = tensors[0].apply(op(), *tensors[1:]).record
    assert record is not None and record.op is not None
    with minidl.no_grad():
        grads = record.op.backward(Tensor.wrap(grad), *record.saved)
        grads = grads if isinstance(grads, tuple | list) else [grads]
        if len(grads) != len(inputs):
            raise Mistake(f"backward must return one gradient for each of: {', '.join(inputs)}.")
        result = grads[position]() if callable(grads[position]) else grads[position]
    if not isinstance(result, Tensor):
        raise Mistake(
            f"backward returned {kind_of(result)}, not a Tensor. "
            "Compute with the Tensors that it is handed, and return the result."
        )
    return result.data


def run_twice_backward(op: type, x: Array) -> Array:
    leaf = Tensor(x, requires_grad=True)
    (first,) = minidl.grad(leaf.apply(op()).sum(), [leaf], create_graph=True)
    return minidl.grad(first.sum(), [leaf])[0].data if first.requires_grad else np.zeros_like(x)


def with_grad(arguments: Arguments) -> Arguments:
    """Add an incoming gradient. It holds no 1, which would hide that it was not used."""
    shape = np.broadcast_shapes(*(array.shape for array in arguments.values()))
    return {**arguments, "grad": counting(shape, arguments["x"].dtype, start=10)}


# Chapter 1

SOFTSIGN_KNOBS: dict[str, Any] = {
    "first": (3, -3, 0, 0.25, -100),
    "shape": ((1,), (2,), (2, 3), (2, 1, 3, 3)),
    "dtype": DTYPES,
}


def softsign_input(settings: Settings) -> Arguments:
    steps = counting(settings["shape"], settings["dtype"], start=0)
    return {"x": settings["first"] - 2 * steps}


class SoftsignLayer(nn.Module):
    def __init__(self, op: type, channels: int) -> None:
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return x.apply(self.op())


SOFTSIGN = Exercise(
    "Softsign",
    minidl.Op,
    ["forward", "backward"],
    [
        Check(
            "forward",
            "The result is x / (1 + |x|), in the dtype of x.",
            SOFTSIGN_KNOBS,
            softsign_input,
            lambda x: x / (1 + abs(x)),
            run_forward,
        ),
        Check(
            "backward",
            "The gradient that goes out is the one that came in, times the derivative at x.",
            SOFTSIGN_KNOBS,
            lambda settings: with_grad(softsign_input(settings)),
            lambda x, grad: grad / (1 + abs(x)) ** 2,
            functools.partial(run_backward, position=0),
        ),
        Check(
            "the second derivative",
            "backward has left the tape, so it has no derivative of its own. NumPy's functions\n"
            "and .data give plain arrays: compute with Tensors alone, as in abs(x).",
            {**SOFTSIGN_KNOBS, "first": (3, -3, 0.25)},  # not at the kink
            softsign_input,
            lambda x: -2 * np.sign(x) / (1 + abs(x)) ** 3,
            run_twice_backward,
        ),
    ],
    lambda op: {"activation": functools.partial(SoftsignLayer, op)},
)


# Chapter 2


def broadcastable_pairs() -> list[tuple[Shape, Shape]]:
    """Every pair of small shapes that broadcast together, the smallest first."""
    shapes = [shape for rank in range(5) for shape in itertools.product((1, 2, 3), repeat=rank)]
    small = [shape for shape in shapes if math.prod(shape) <= 12]
    pairs = [
        (a, b)
        for b, a in itertools.product(small, small)  # among equals, the gain is the smaller
        if all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))
    ]
    return sorted(pairs, key=lambda pair: sum(math.prod(shape) + len(shape) for shape in pair))


SCALE_KNOBS: dict[str, Any] = {"shapes": broadcastable_pairs(), "dtype": DTYPES}


def scale_input(settings: Settings) -> Arguments:
    (x_shape, gain_shape), dtype = settings["shapes"], settings["dtype"]
    return {"x": counting(x_shape, dtype, start=2), "gain": counting(gain_shape, dtype, start=5)}


def sum_of_uses(operand: Array, terms: Array) -> Array:
    """For each element of `operand`, the sum of `terms` over the places it was broadcast to."""
    elements = np.broadcast_to(np.arange(operand.size).reshape(operand.shape), terms.shape)
    return np.bincount(elements.ravel(), terms.ravel()).reshape(operand.shape).astype(operand.dtype)


class ScaleLayer(nn.Module):
    """A ReLU, then a gain that is learnt for each channel."""

    def __init__(self, op: type, channels: int) -> None:
        self.op, self.gain = op, nn.Parameter(minidl.ones((channels, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(x).apply(self.op(), self.gain)


SUM_RULE = (
    "A gradient has its input's shape. An element that was used in many places gets their sum."
)
SCALE = Exercise(
    "Scale",
    minidl.Op,
    ["forward", "backward"],
    [
        Check(
            "forward",
            "The result is x * gain.",
            SCALE_KNOBS,
            scale_input,
            lambda x, gain: x * gain,
            run_forward,
        ),
        Check(
            "the gradient for gain",
            SUM_RULE,
            SCALE_KNOBS,
            lambda settings: with_grad(scale_input(settings)),
            lambda x, gain, grad: sum_of_uses(gain, grad * x),
            functools.partial(run_backward, position=1),
        ),
        Check(
            "the gradient for x",
            SUM_RULE,
            SCALE_KNOBS,
            lambda settings: with_grad(scale_input(settings)),
            lambda x, gain, grad: sum_of_uses(x, grad * gain),
            functools.partial(run_backward, position=0),
        ),
    ],
    lambda op: {"activation": functools.partial(ScaleLayer, op)},
)

"""Watches what each weighted layer and each activation puts out, and the gradient that returns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl.graph.source import users_line
from minidl.nn.module import Layer, Module
from minidl.ops import activations, convolution, elementwise, linear
from minidl.tape import Observer, Record, Step
from minidl.tensor import Tensor

_WEIGHTED = convolution.Conv, convolution.ConvTranspose, linear.Linear, linear.MatMul
_ACTIVATIONS = elementwise.ReLU, elementwise.Tanh, elementwise.Sigmoid, activations.Activation
_FLAT = 0.99  # beyond this part of its range, tanh or sigmoid has 2% of its steepest slope


class Signal(NamedTuple):
    """One layer's output: its `mean` and `std`, and the `grad_norm` of the loss's gradient there.

    `variation` is its standard deviation from sample to sample, to which a bias adds nothing.
    `saturated` is the fraction on the flat ends of a tanh or a sigmoid, and otherwise None.
    """

    name: str
    is_weighted: bool
    mean: float
    std: float
    variation: float
    saturated: float | None
    grad_norm: float | None = None


class SignalRecorder(Observer):
    """Hooks into `model` for good, so use it inside a `snapshot`."""

    def __init__(self, model: Module) -> None:
        self.signals: dict[Record, Signal] = {}
        self.gains: dict[int, float] = {}  # by a weight's id: the factor by which it scales noise
        self._layer = ""
        for name, module in model.named_modules():
            if name and isinstance(module, Layer):
                title = f"{name}: {type(module).__name__}"
                module.register_forward_pre_hook(lambda *_, title=title: self._enter(title))
                module.register_forward_hook(lambda *_: self._enter(""))

    def _enter(self, title: str) -> None:
        self._layer = title

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        if not (isinstance(record.op, _WEIGHTED + _ACTIVATIONS) and result.size):
            return
        y = np.atleast_1d(result.numpy()).astype(np.float64)
        self.signals[record] = Signal(
            self._layer or f"{record.name.lower()} at {users_line().place}",
            isinstance(record.op, _WEIGHTED),
            float(y.mean()),
            float(y.std()),
            math.sqrt(y.var(axis=0).mean()),
            _saturated(record, y),
        )
        if isinstance(record.op, _WEIGHTED):
            weight = inputs[1].numpy().astype(np.float64)
            self.gains[id(inputs[1])] = math.sqrt(np.mean(weight**2) * _fan_in(record, inputs, y))

    def on_backward(self, step: Step) -> None:
        if step.record in self.signals and (grad := step.result_grads[0]) is not None:
            norm = float(np.linalg.norm(grad.numpy().astype(np.float64)))
            self.signals[step.record] = self.signals[step.record]._replace(grad_norm=norm)


def _saturated(record: Record, y: NDArray[Any]) -> float | None:
    match record.op:
        case elementwise.Tanh():
            return float(np.mean(abs(y) > _FLAT))
        case elementwise.Sigmoid():
            return float(np.mean(abs(2 * y - 1) > _FLAT))
    return None


def _fan_in(record: Record, inputs: Sequence[Tensor], y: NDArray[Any]) -> float:
    """How many products each element of the result sums, on average."""
    x, weight = inputs[:2]
    match record.op:
        case convolution.Conv():
            return math.prod(weight.shape[1:])
        case convolution.ConvTranspose():
            return x.size * math.prod(weight.shape[1:]) / y.size
    return x.shape[-1]

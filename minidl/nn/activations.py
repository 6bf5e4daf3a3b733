"""Layers whose result has the input's shape: activations, Dropout and Identity."""

from collections.abc import Sequence
from typing import Any

from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.module import Layer
from minidl.shapes import Shape
from minidl.tensor import Operand, Tensor


class _SameShape(Layer):
    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        return tuple(input_shape)


class Identity(_SameShape):
    """Returns its input, of any shape."""

    def forward(self, x: Any) -> Any:
        return x


class ReLU(_SameShape):
    """`max(x, 0)`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.relu(x)


class LeakyReLU(_SameShape):
    """`x` where it is positive and `negative_slope * x` elsewhere, on any shape."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Operand) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)


class GELU(_SameShape):
    """A smooth ReLU, on any shape. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return F.gelu(x, self.approximate)


class SiLU(_SameShape):
    """`x * sigmoid(x)`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.silu(x)


class Sigmoid(_SameShape):
    """`1 / (1 + exp(-x))`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.sigmoid(x)


class Tanh(_SameShape):
    """The hyperbolic tangent, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.tanh(x)


class Softmax(_SameShape):
    """Scores of any shape as probabilities that sum to one along `axis`."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Operand) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_SameShape):
    """The logarithm of Softmax, on any shape."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Operand) -> Tensor:
        return F.log_softmax(x, self.axis)


class Dropout(_SameShape):
    """In training, zeroes each element of any shape with probability `p`, and scales the rest."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.fraction("Dropout", "p", p)

    def forward(self, x: Operand) -> Tensor:
        return F.dropout(x, self.p, self.training)

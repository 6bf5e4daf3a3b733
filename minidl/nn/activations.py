"""Layers whose result has the input's shape: activations, dropout and Identity."""

from collections.abc import Sequence
from typing import Any

from minidl.core import Operand, Shape, Tensor, with_hints
from minidl.core.functions import full
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.module import Layer, Parameter


class _SameShape(Layer):
    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        return tuple(input_shape)


class _WithoutSettings(_SameShape):
    @with_hints
    def __init__(self) -> None:
        """There is nothing to set, not even PyTorch's `inplace`."""


class Identity(_SameShape):
    """Returns its input, of any shape."""

    def forward(self, x: Any) -> Any:
        return x


class ReLU(_WithoutSettings):
    """`max(x, 0)`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.relu(x)


class LeakyReLU(_SameShape):
    """`x` where it is positive and `negative_slope * x` elsewhere, on any shape."""

    @with_hints
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Operand) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)


class PReLU(_SameShape):
    """A LeakyReLU of `(N, C, ...)` that learns `num_parameters` slopes, 1 or C, from `init` on."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = checks.positive("PReLU", "num_parameters", num_parameters)
        self.init = checks.number("PReLU", "init", init)
        self.weight = Parameter(full(num_parameters, init))

    def forward(self, x: Operand) -> Tensor:
        return F.prelu(x, self.weight)


class ReLU6(_WithoutSettings):
    """`min(max(x, 0), 6)`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.relu6(x)


class ELU(_SameShape):
    """`x` where it is positive and `alpha * (exp(x) - 1)` elsewhere, on any shape."""

    @with_hints
    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = checks.number("ELU", "alpha", alpha)

    def forward(self, x: Operand) -> Tensor:
        return F.elu(x, self.alpha)


class Softplus(_SameShape):
    """`log(1 + exp(beta * x)) / beta`, on any shape. Where `beta * x > threshold`, it is `x`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = checks.number("Softplus", "beta", beta)
        self.threshold = checks.number("Softplus", "threshold", threshold)

    def forward(self, x: Operand) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)


class Hardsigmoid(_WithoutSettings):
    """`relu6(x + 3) / 6`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.hardsigmoid(x)


class Hardswish(_WithoutSettings):
    """`x * relu6(x + 3) / 6`, on any shape."""

    def forward(self, x: Operand) -> Tensor:
        return F.hardswish(x)


class GELU(_SameShape):
    """A smooth ReLU, on any shape. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return F.gelu(x, self.approximate)


class SiLU(_WithoutSettings):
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

    @with_hints
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Operand) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_SameShape):
    """The logarithm of Softmax, on any shape."""

    @with_hints
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Operand) -> Tensor:
        return F.log_softmax(x, self.axis)


class Dropout(_SameShape):
    """In training, zeroes each element of any shape with probability `p`, and scales the rest."""

    @with_hints
    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.fraction("Dropout", "p", p)

    def forward(self, x: Operand) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Dropout2D(_SameShape):
    """Dropout of whole channels of `(N, C, H, W)`, each with probability `p`."""

    @with_hints
    def __init__(self, p: float = 0.5, *, data_format: str = "NCHW") -> None:
        checks.is_channels_last("Dropout2D", data_format)
        self.p, self.data_format = checks.fraction("Dropout2D", "p", p), data_format

    def forward(self, x: Operand) -> Tensor:
        return F.dropout2d(x, self.p, self.training, data_format=self.data_format)

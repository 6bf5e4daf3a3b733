"""The dense layer, and the initial weights that it shares with convolutions."""

import math
from collections.abc import Sequence

from minidl import rng
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.linear import linear_shape
from minidl.nn.module import Layer, Parameter
from minidl.shapes import Shape
from minidl.tensor import Operand, Tensor


def initial_weights(shape: Shape, bias_size: int | None) -> tuple[Parameter, Parameter | None]:
    """A weight and perhaps a bias, uniform within `1 / sqrt(fan_in)`, the inputs of one unit.

    This is PyTorch's default: Kaiming uniform initialisation (He et al., 2015) with `a = sqrt(5)`.
    """
    bound = 1 / math.sqrt(math.prod(shape[1:]))

    def uniform(shape: Shape) -> Parameter:
        return Parameter(rng.generator().uniform(-bound, bound, shape).astype("float32"))

    return uniform(shape), None if bias_size is None else uniform((bias_size,))


class Linear(Layer):
    """`x @ weight.T + bias`: `(..., in_features)` to `(..., out_features)`.

    The weight is `(out_features, in_features)`, with Kaiming uniform initialisation as in PyTorch.
    `bias=False` leaves the bias out.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = checks.positive("Linear", "in_features", in_features)
        self.out_features = checks.positive("Linear", "out_features", out_features)
        shape = (self.out_features, self.in_features)
        self.weight, self.bias = initial_weights(shape, out_features if bias else None)

    def forward(self, x: Operand) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        return linear_shape(tuple(input_shape), self.weight.shape)

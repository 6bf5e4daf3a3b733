"""The dense layer's product."""

import math

from minidl.nn.functional import checks
from minidl.ops.linear import Linear
from minidl.shapes import Shape
from minidl.tensor import Operand, Tensor


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`: `(..., inputs)` with `(outputs, inputs)` gives `(..., outputs)`."""
    x, weight, *biases = checks.with_weights("linear", x, weight, bias)
    shape = linear_shape(x.shape, weight.shape)
    for bias in biases:
        checks.check_shape("linear", "a bias", bias, weight.shape[:1])
    if x.ndim == 2:
        return x.apply(Linear(), weight, *biases)
    return linear(x.reshape(math.prod(shape[:-1]), x.shape[-1]), weight, *biases).reshape(shape)


def linear_shape(shape: Shape, weight_shape: Shape) -> Shape:
    """The shape of `linear`'s result."""
    if len(weight_shape) != 2:
        raise ValueError(f"linear: expected a weight (outputs, inputs), got shape {weight_shape}")
    outputs, inputs = weight_shape
    if shape[-1:] != (inputs,):
        fix = ". Flatten the images first" if len(shape) > 2 else ""
        raise ValueError(
            f"linear: weight {weight_shape} takes {inputs} features on the last axis, "
            f"but the input is {shape}{fix}"
        )
    return (*shape[:-1], outputs)

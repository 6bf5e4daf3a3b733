"""im2col and col2im, which are each other's gradient, and the three products of convolution.

A convolution ties together an input, a weight and an output. Given any two, one product yields the
third, so each product's gradients are the other two.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.core.engine import Op
from minidl.core.kernels import Array, other_axes
from minidl.core.window import Window

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


@dataclass(eq=False)
class Im2Col(Op):
    """`(N, C, *input_size)` to `(N, C, elements, *output_size)`."""

    saves = "nothing"
    window: Window
    pad_value: float = 0

    def forward(self, x: Array) -> Array:
        return self.backend.im2col(x, self.window, self.pad_value)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.apply(Col2Im(self.window))


@dataclass(eq=False)
class Col2Im(Op):
    """`(N, C, elements, *output_size)` to `(N, C, *input_size)`. Overlaps add."""

    saves = "nothing"
    window: Window

    def forward(self, cols: Array) -> Array:
        return self.backend.col2im(cols, self.window)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.apply(Im2Col(self.window))


@dataclass(eq=False)
class Conv(Op):
    """The output, from the input, the weight and perhaps a bias."""

    window: Window
    groups: int

    def forward(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return self.backend.conv(x, weight, bias, self.window, self.groups)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        return (
            lambda: grad.apply(ConvTranspose(self.window, self.groups), weight),
            lambda: x.apply(ConvWeightGrad(self.window, self.groups), grad),
            *[lambda: grad.sum(other_axes(grad)) for _ in bias],
        )


@dataclass(eq=False)
class ConvTranspose(Op):
    """The input's side, from the output's side `y` and the weight."""

    window: Window
    groups: int

    def forward(self, y: Array, weight: Array) -> Array:
        return self.backend.conv_input_grad(y, weight, self.window, self.groups)

    def backward(self, grad: Tensor, y: Tensor, weight: Tensor) -> Any:
        return (
            lambda: grad.apply(Conv(self.window, self.groups), weight),
            lambda: grad.apply(ConvWeightGrad(self.window, self.groups), y),
        )


@dataclass(eq=False)
class ConvWeightGrad(Op):
    """The weight's side, from the input and the output's side `y`."""

    window: Window
    groups: int

    def forward(self, x: Array, y: Array) -> Array:
        return self.backend.conv_weight_grad(x, y, self.window, self.groups)

    def backward(self, grad: Tensor, x: Tensor, y: Tensor) -> Any:
        return (
            lambda: y.apply(ConvTranspose(self.window, self.groups), grad),
            lambda: x.apply(Conv(self.window, self.groups), grad),
        )

"""Functions of one operand, applied to each element."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.core import rng
from minidl.core.backends import backend_for
from minidl.core.engine import Op
from minidl.core.kernels import Array
from minidl.core.shapes import Shape

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from minidl.core.tensor import Tensor


class Elementwise(Op):
    is_elementwise = True


class RunKernel(Op):
    """One of the backend's kernels, as a step of a gradient that is not differentiated again."""

    def __init__(self, kernel: str, *settings: Any) -> None:
        self.kernel, self.settings = kernel, settings

    def forward(self, *arrays: Array) -> Any:
        return getattr(self.backend, self.kernel)(*arrays, *self.settings)


class Negate(Elementwise):
    saves = "nothing"

    def forward(self, x: Array) -> Array:
        return -x

    def backward(self, grad: Tensor) -> Tensor:
        return -grad


class Abs(Elementwise):
    def forward(self, x: Array) -> Array:
        return abs(x)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * (x > 0) - grad * (x < 0)


@dataclass(eq=False)
class FixedPower(Elementwise):
    """`x ** exponent` for an exponent that is a plain number."""

    exponent: float

    def forward(self, x: Array) -> Array:
        return x**self.exponent

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * self.exponent * x ** (self.exponent - 1) if self.exponent else grad * 0


class Exp(Elementwise):
    saves = "result"

    def forward(self, x: Array) -> Array:
        return self.xp.exp(x)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return grad * result


class Log(Elementwise):
    def forward(self, x: Array) -> Array:
        return self.xp.log(x)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad / x


class Log1p(Elementwise):
    def forward(self, x: Array) -> Array:
        return self.xp.log1p(x)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad / (1 + x)


@dataclass(eq=False)
class Staircase(Elementwise):
    """NumPy's "sign", "floor", "ceil" or "rint", which are flat wherever they have a derivative."""

    saves = "nothing"
    function: str

    def forward(self, x: Array) -> Array:
        return getattr(self.xp, self.function)(x)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.where(False, 0)


class Sqrt(Elementwise):
    saves = "result"

    def forward(self, x: Array) -> Array:
        return self.xp.sqrt(x)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return grad / (2 * result)


class Sin(Elementwise):
    def forward(self, x: Array) -> Array:
        return self.xp.sin(x)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * x.cos()


class Cos(Elementwise):
    def forward(self, x: Array) -> Array:
        return self.xp.cos(x)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return -grad * x.sin()


class Tanh(Elementwise):
    saves = "result"

    def forward(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return grad * (1 - result * result)


class Erf(Elementwise):
    def forward(self, x: Array) -> Array:
        return self.backend.erf(x)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * (2 / math.sqrt(math.pi)) * (-x * x).exp()


class Sigmoid(Elementwise):
    saves = "result"

    def forward(self, x: Array) -> Array:
        return self.backend.sigmoid(x)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return grad * result * (1 - result)


class ReLU(Elementwise):
    saves = "result"

    def forward(self, x: Array) -> Array:
        return self.backend.relu(x)

    def backward(self, grad: Tensor, result: Tensor) -> Tensor:
        return grad.apply(ReLUGrad(), result)


class ReLUGrad(Elementwise):
    """Lets `x` through wherever a ReLU's result, `gate`, is not zero."""

    def forward(self, x: Array, gate: Array) -> Array:
        return self.backend.relu_grad(x, gate)

    def backward(self, grad: Tensor, x: Tensor, gate: Tensor) -> Any:
        return grad.apply(ReLUGrad(), gate), None


@dataclass(eq=False)
class Dropout(Elementwise):
    """`x` times a random mask, which is `1 / keep` with probability `keep`, and otherwise zero."""

    saves = "nothing"
    num_aux = 1
    keep: float

    def draw_mask(self, shape: Shape, dtype: DTypeLike, like: Tensor) -> Tensor:
        """A new mask, on the device of `like`."""
        return like.wrap(like.backend.dropout_mask(shape, self.keep, dtype, rng.draw_seed()))

    def forward(self, x: Array, mask: Array) -> tuple[Array, Array]:
        return x * mask, mask

    def backward(self, grad: Tensor, mask: Tensor) -> Any:
        return grad * mask, None


@dataclass(eq=False)
class Bounded(Elementwise):
    """`x` itself, if it lies from `low` to `high`. As an op, this check can be part of a plan."""

    saves = "nothing"
    what: str
    low: float
    high: float

    def forward(self, x: Array) -> Array:
        if not self.backend.all_within(x, self.low, self.high):
            outside = x[~((x >= self.low) & (x <= self.high))]
            raise OutOfBoundsError(
                f"{self.what} must lie between {self.low} and {self.high}, "
                f"got {outside[0].item():.9g}"
            )
        return x[...]

    def backward(self, grad: Tensor) -> Tensor:
        return grad


class OutOfBoundsError(IndexError, ValueError):
    """An index or a probability is out of range."""


@dataclass(eq=False)
class Cast(Elementwise):
    """A copy in row-major order, in another dtype or in the same one."""

    saves = "nothing"
    dtype: DTypeLike

    def forward(self, x: Array) -> Array:
        return self.backend.copy(x) if x.dtype == self.dtype else x.astype(self.dtype, order="C")

    def backward(self, grad: Tensor) -> Tensor:
        return grad  # the tape gives every gradient its input's dtype


@dataclass(eq=False)
class Move(Elementwise):
    """A copy on another device."""

    saves = "nothing"
    device: str

    def forward(self, x: Array) -> Array:
        return backend_for(self.device).asarray(self.backend.to_host(x))

    def backward(self, grad: Tensor) -> Tensor:
        return grad.to(self.backend.device)

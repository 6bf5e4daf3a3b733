"""Activations, each a formula with its derivative below. A backend runs one in a single pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core import engine
from minidl.core.formulas import Math
from minidl.core.kernels import Array
from minidl.core.ops.elementwise import Elementwise, Erf, Exp, Log1p, RunKernel, Sigmoid

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor

_ON_THE_TAPE = Math(Exp(), Log1p(), Erf(), Sigmoid(), lambda mask, a, b: b.where(~mask, a))


@dataclass(unsafe_hash=True)
class Activation(Elementwise):
    """A subclass defines `value` and `derivative`, in which `m` holds `exp` and its kin."""

    def value(self, m: Math, x: Any) -> Any:
        raise NotImplementedError

    def derivative(self, m: Math, x: Any) -> Any:
        raise NotImplementedError

    def forward(self, x: Array) -> Array:
        if x.dtype == np.float16:  # to round only once
            return self.forward(x.astype(np.float32)).astype(np.float16)
        return self.backend.activation(x, self)

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        if engine.grad_mode.is_enabled or x.dtype == np.float16:  # a second derivative may follow
            wide = x.astype(np.promote_types(x.dtype, np.float32))
            derivative: Tensor = self.derivative(_ON_THE_TAPE, wide)
            return grad * derivative
        return grad.apply(RunKernel("activation_grad", self), x)


def step(x: Any) -> Any:
    """1 where `x` is positive, and 0 elsewhere."""
    return (x > 0).astype(x.dtype)


@dataclass(unsafe_hash=True)
class LeakyReLU(Activation):
    slope: float

    def value(self, m: Math, x: Any) -> Any:
        return x.clip(0, math.inf) + self.slope * x.clip(-math.inf, 0)

    def derivative(self, m: Math, x: Any) -> Any:
        return step(x) * (1 - self.slope) + self.slope


class NegativePart(Activation):
    """`min(x, 0)`: what ReLU leaves out."""

    def value(self, m: Math, x: Any) -> Any:
        return x.clip(-math.inf, 0)

    def derivative(self, m: Math, x: Any) -> Any:
        return 1 - step(x)


class ReLU6(Activation):
    def value(self, m: Math, x: Any) -> Any:
        return x.clip(0, 6)

    def derivative(self, m: Math, x: Any) -> Any:
        return step(x) * step(6 - x)


@dataclass(unsafe_hash=True)
class ELU(Activation):
    alpha: float

    def value(self, m: Math, x: Any) -> Any:
        return x.clip(0, math.inf) + self.alpha * (m.exp(x.clip(-math.inf, 0)) - 1)

    def derivative(self, m: Math, x: Any) -> Any:
        is_positive = step(x)
        return is_positive + (1 - is_positive) * self.alpha * m.exp(x.clip(-math.inf, 0))


class GELU(Activation):
    """`x` times the standard normal distribution function."""

    def value(self, m: Math, x: Any) -> Any:
        return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))

    def derivative(self, m: Math, x: Any) -> Any:
        near = x.clip(-40, 40)  # whose square cannot overflow
        density = m.exp(-0.5 * near * near) * (1 / math.sqrt(2 * math.pi))
        return 0.5 * (1 + m.erf(x * math.sqrt(0.5))) + near * density


class TanhGELU(Activation):
    """`x * (1 + tanh(u)) / 2`, which is `x * sigmoid(2 * u)`, with a cubic `u`."""

    LINEAR = 2 * math.sqrt(2 / math.pi)
    CUBIC = 0.044715 * LINEAR

    def value(self, m: Math, x: Any) -> Any:
        near = x.clip(-40, 40)  # whose cube cannot overflow
        return x * m.sigmoid(near * (self.LINEAR + self.CUBIC * near * near))

    def derivative(self, m: Math, x: Any) -> Any:
        near = x.clip(-40, 40)
        square = near * near
        gate = m.sigmoid(near * (self.LINEAR + self.CUBIC * square))
        return gate * (1 + near * (1 - gate) * (self.LINEAR + 3 * self.CUBIC * square))


class SiLU(Activation):
    def value(self, m: Math, x: Any) -> Any:
        return x * m.sigmoid(x)

    def derivative(self, m: Math, x: Any) -> Any:
        gate = m.sigmoid(x)
        return gate * (1 + x * (1 - gate))


@dataclass(unsafe_hash=True)
class Softplus(Activation):
    """`log(1 + exp(beta * x)) / beta`, without overflow. Beyond the `threshold` it is `x`."""

    beta: float = 1
    threshold: float = math.inf

    def value(self, m: Math, x: Any) -> Any:
        z = self.beta * x
        smooth = (z.clip(0, math.inf) + m.log1p(m.exp(-abs(z)))) / self.beta
        return m.where(z > self.threshold, x, smooth)

    def derivative(self, m: Math, x: Any) -> Any:
        z = self.beta * x
        return m.where(z > self.threshold, 1, m.sigmoid(z))


class HardSigmoid(Activation):
    def value(self, m: Math, x: Any) -> Any:
        return (x + 3).clip(0, 6) / 6

    def derivative(self, m: Math, x: Any) -> Any:
        return step(3 - abs(x)) * (1 / 6)


class HardSwish(Activation):
    def value(self, m: Math, x: Any) -> Any:
        return x * ((x + 3).clip(0, 6) / 6)

    def derivative(self, m: Math, x: Any) -> Any:
        near = x.clip(-3, 3)
        return (near + near * step(3 - abs(x))) * (1 / 6) + 0.5


@dataclass(unsafe_hash=True)
class Huber(Activation):
    """`x * x / 2`, continued by its tangents beyond `delta`."""

    delta: float

    def value(self, m: Math, x: Any) -> Any:
        near = x.clip(-self.delta, self.delta)
        return near * (x - 0.5 * near)

    def derivative(self, m: Math, x: Any) -> Any:
        return x.clip(-self.delta, self.delta)

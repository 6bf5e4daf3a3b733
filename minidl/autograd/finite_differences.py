"""Compares the gradient that the tape gives with what nudging the inputs gives."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl.autograd.grad import grad
from minidl.functions import concatenate
from minidl.functions.creation import zeros_like
from minidl.tensor import Tensor

Values: TypeAlias = NDArray[Any]

STEP = 1e-6
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-7


class Probe:
    """The number `sum(weights * run())`, as a function of the `variables` that `run` reads.

    With random weights, one backward pass through that number tests the whole Jacobian.
    """

    def __init__(self, run: Callable[[], Sequence[Tensor]], variables: Sequence[Tensor]) -> None:
        self.run, self.variables = run, variables
        self.result = self.evaluate().numpy()
        self.weights = scattered(self.result.size, seed=len(variables))

    def evaluate(self) -> Tensor:
        """All the results, joined into one float64 vector."""
        return concatenate([y.flatten().astype(np.float64) for y in self.run()])

    def derivative(self) -> "Probe":
        """The probe of our gradients. They depend on the weights too, the last variable."""
        weights = Tensor(self.weights, requires_grad=True, device=self.variables[0].device)
        return Probe(lambda: self.backward(weights, create_graph=True), [*self.variables, weights])

    def backward(self, weights: Tensor | Values, create_graph: bool = False) -> Sequence[Tensor]:
        """Each variable's gradient, by the tape."""
        y = self.evaluate()
        if not y.requires_grad:
            return [zeros_like(x) for x in self.variables]
        # `run` may use results from before the check, whose records must outlive it.
        return grad(y, self.variables, create_graph, gradient=weights, retain_graph=True)

    def change(self, x: Tensor, move: Values) -> Values:
        """How much the result changes when `x` moves by `move`."""
        start = x.data
        x.adopt(x.backend.asarray(np.asarray(x.numpy() + move.reshape(x.shape))))
        try:
            moved = self.evaluate().numpy()
        finally:
            x.adopt(start)
        change, has_moved = np.zeros_like(moved), moved != self.result
        np.subtract(moved, self.result, out=change, where=has_moved)  # inf - inf would be NaN
        return change

    def derivatives(self, x: Tensor, index: int) -> tuple[Values, Values]:
        """Each result's measured derivative to the left and to the right of one element of `x`."""
        move = np.zeros(x.size)
        move[index] = step = STEP * _scale(x)[index]
        return -self.change(x, -move) / step, self.change(x, move) / step

    def agrees(self, x: Tensor, gradient: Values, indices: range, step: float = STEP) -> bool:
        """Whether `gradient` predicts what happens when all of `indices` move a little at once."""
        direction = np.zeros(x.size)
        direction[indices] = scattered(len(indices), seed=0) * _scale(x)[indices]
        rise = self.change(x, step * direction) - self.change(x, -step * direction)
        measured = self.weights @ rise / (2 * step)
        terms = gradient.ravel()[indices] * direction[indices]
        rounding = 1e-15 * np.linalg.norm(self.result[np.isfinite(self.result)]) / step
        tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.linalg.norm(terms) + rounding
        return bool(abs(measured - terms.sum()) <= tolerance < np.inf)

    def wrong_index(self, x: Tensor, gradient: Values, indices: range) -> int | None:
        """The first of `indices` at which `gradient` is wrong. Halving finds it in a few runs."""
        if not indices or self.agrees(x, gradient, indices):
            return None
        if len(indices) == 1:  # a sharp bend nearby spoils the measurement, but not a finer one
            return None if self.agrees(x, gradient, indices, STEP / 100) else indices[0]
        middle = len(indices) // 2
        first = self.wrong_index(x, gradient, indices[:middle])
        return self.wrong_index(x, gradient, indices[middle:]) if first is None else first


def _scale(x: Tensor) -> Values:
    """How far to stretch each element's step, so that rounding does not swallow it."""
    sizes = abs(x.numpy().ravel())
    return np.where(np.isfinite(sizes) & (sizes > 1), sizes, 1)


def scattered(count: int, seed: int) -> Values:
    """Repeatable numbers of either sign. None is near zero, where it would hide a fault."""
    generator = np.random.default_rng(seed)
    signs: Values = generator.choice([-1, 1], count)
    return signs * generator.uniform(0.5, 1.5, count)

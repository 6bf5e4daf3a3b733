"""A wrong gradient: where it is, and which of the usual mistakes would explain it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minidl.autograd.finite_differences import STEP, Probe, Values
from minidl.shapes import broadcasts
from minidl.tensor import Tensor


@dataclass
class Fault:
    """The tape's `gradient` for one of a probe's variables is wrong at the flat index `index`."""

    probe: Probe
    order: int
    variable: int
    gradient: Values
    index: int
    create_graph: bool

    @property
    def x(self) -> Tensor:
        """The variable whose gradient is wrong."""
        return self.probe.variables[self.variable]

    def describe(self, positions: Sequence[int], cause: str | None) -> str:
        """The report. `positions` holds each variable's place among the function's inputs."""
        is_input = self.variable < len(positions)
        name = f"input {positions[self.variable]}" if is_input else "the incoming gradient"
        output, from_tape, measured = self._wrong_derivative()
        shapes = [y.shape for y in self.probe.run()]
        whole = "the result" if self.order == 1 else f"the gradient of order {self.order - 1}"
        place = _element(output, shapes[0]) if len(shapes) == 1 and self.order == 1 else output
        subject = f"{whole} at element {place}"
        if f"{from_tape:.5g}" == f"{measured:.5g}":  # it takes another incoming gradient to show
            subject, from_tape = f"a weighted sum of {whole}", self.gradient.flat[self.index]
            measured = self.probe.weights @ np.mean(
                self.probe.derivatives(self.x, self.index), axis=0
            )
        digits = 6 if f"{from_tape:.6g}" != f"{measured:.6g}" else 12
        mode = " with create_graph" if self.create_graph else ""
        lines = [
            f"has a wrong gradient of order {self.order}{mode}",
            f"{name}, of shape {self.x.shape}, at element {_element(self.index, self.x.shape)}",
            f"the derivative of {subject}",
            f"  by backward:           {from_tape:.{digits}g}",
            f"  by finite differences: {measured:.{digits}g}",
        ]
        return "\n  ".join([*lines, f"likely cause: {cause}"] if cause else lines)

    def _wrong_derivative(self) -> tuple[int, float, float]:
        """An output whose derivative is wrong, found by halving, and its two values."""
        measured = np.mean(self.probe.derivatives(self.x, self.index), axis=0)

        def error(outputs: range) -> float:
            weights = np.zeros_like(measured)
            weights[outputs] = self.probe.weights[outputs]
            gap = self._backward(weights).flat[self.index] - weights[outputs] @ measured[outputs]
            return np.inf if np.isnan(gap) else float(abs(gap))

        outputs = range(measured.size)
        while len(outputs) > 1:
            middle = len(outputs) // 2
            outputs = max(outputs[:middle], outputs[middle:], key=error)
        one_hot = np.zeros_like(measured)
        one_hot[outputs] = 1
        return outputs[0], self._backward(one_hot).flat[self.index], measured[outputs[0]]

    def cause_in_values(self) -> str | None:
        """A reason why no gradient could pass at this point."""
        left, right = self.probe.derivatives(self.x, self.index)
        if not np.isfinite([left, right]).all():
            return "the result is NaN or infinite at or beside this point. Check other inputs"
        if self.probe.change(self.x, np.zeros(self.x.size)).any():
            return "two runs on the same inputs differ. Draw random numbers through minidl"
        if coarse := [y.dtype for y in self.probe.run() if y.dtype != np.float64]:
            return f"the result is rounded to {coarse[0]}, too coarse for finite differences"
        if (is_bent := ~np.isclose(left, right, rtol=1e-2, atol=1e-3)).any():
            return (
                f"a kink or a jump: a derivative is {left[is_bent][0]:z.4g} on the left and "
                f"{right[is_bent][0]:.4g} on the right. Move the inputs off it"
            )
        return None

    def cause_in_op(self, inputs: Sequence[Tensor]) -> str | None:
        """The likely mistake, if the probe runs one op on `inputs`."""
        if cause := self.cause_in_values():
            return cause
        if self.order > 1:
            return (
                "backward leaves the tape. It must compute with the Tensors that it is handed, "
                "not with their .data or with arrays kept by forward"
            )
        if not np.isfinite(self.gradient).all():
            return "backward gives NaN or infinity where the derivative is finite, as 0 / 0 would"
        if not self.gradient.any():
            return "backward returns None or zeros for this input"

        shape = self.probe.run()[0].shape
        factor = self._constant_factor()
        is_broadcast = self.x.size < self.probe.result.size and broadcasts(self.x.shape, shape)
        if factor and np.isclose(factor, -1):
            return "a wrong sign"
        if factor and not (is_broadcast and np.isclose(factor * np.prod(shape), self.x.size)):
            return f"a constant factor: backward gives {factor:.6g} times the true gradient"
        if self._is_transposed(inputs, shape):
            return "a transpose is missing, or there is one too many"
        if np.array_equal(self.gradient, self._backward(2 * self.probe.weights)):
            return "backward ignores the incoming gradient. The chain rule multiplies by it"
        if is_broadcast:
            return (
                f"a missing broadcast sum: the input is broadcast to the result's shape {shape}, "
                "so its gradient is the sum over all its copies"
            )
        return None

    def _backward(self, weights: Values) -> Values:
        return self.probe.backward(weights, self.create_graph)[self.variable].numpy()

    def _would_pass(self, gradient: Values) -> bool:
        return self.probe.agrees(self.x, gradient, range(self.x.size))

    def _constant_factor(self) -> float | None:
        """The one number by which every element is off. One element alone cannot tell."""
        largest = int(abs(self.gradient).argmax())
        derivative = self.probe.weights @ np.mean(self.probe.derivatives(self.x, largest), axis=0)
        if not derivative:
            return None
        factor = float(self.gradient.flat[largest] / derivative)
        is_telling = self.x.size > 1 or np.isclose(factor, -1)
        return factor if is_telling and self._would_pass(self.gradient / factor) else None

    def _is_transposed(self, inputs: Sequence[Tensor], result_shape: tuple[int, ...]) -> bool:
        """Whether turning the gradient, the Jacobian or a square input mends the fault."""
        if _is_square(self.x) and self._would_pass(self.gradient.swapaxes(-1, -2)):
            return True
        if result_shape == self.x.shape:
            pushed_forward = self.probe.change(self.x, STEP * self.probe.weights) / STEP
            if np.allclose(self.gradient.ravel(), pushed_forward, rtol=1e-4, atol=1e-6):
                return True
        for matrix in filter(_is_square, inputs):
            start = matrix.data
            matrix.adopt(start.swapaxes(-1, -2).copy())
            turned = self._backward(self.probe.weights)
            matrix.adopt(start)
            if self._would_pass(turned):
                return True
        return False


def first_fault(probes: Sequence[Probe]) -> Fault | None:
    """The first wrong element of the lowest wrong order, given a probe for each order."""
    for order, probe in enumerate(probes, start=1):
        # An op may have a second formula for when its gradient goes on the tape.
        for create_graph in (False, True) if order < len(probes) else (False,):
            for variable, gradient in enumerate(probe.backward(probe.weights, create_graph)):
                x, values = probe.variables[variable], gradient.numpy()
                if (index := probe.wrong_index(x, values, range(x.size))) is not None:
                    return Fault(probe, order, variable, values, index, create_graph)
    return None


def _element(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, shape)))


def _is_square(x: Tensor) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1

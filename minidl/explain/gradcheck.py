"""`gradcheck`: tests a function's gradients, and finds the op that is to blame for a wrong one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minidl._support.containers import leaves
from minidl.compiler.tracer import Tracer, Value, snapshot
from minidl.core import Tensor, engine
from minidl.core.functions import concatenate, zeros_like
from minidl.core.grad import grad
from minidl.core.shapes import broadcasts, is_integer

Values: TypeAlias = NDArray[Any]

STEP = 1e-6
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-7


class GradcheckError(RuntimeError):
    """A gradient disagrees with finite differences. The message says where, and perhaps why."""


def gradcheck(f: Callable[..., Any], inputs: Tensor | Sequence[Any], order: int = 1) -> bool:
    """Compare the gradients of `f(*inputs)`, up to `order`, with finite differences.

    Returns True, or raises a RuntimeError that names the first wrong op and the likely cause.
    It checks the inputs that require a gradient or, if none does, all float Tensors and arrays.
    The work is done in float64. The inputs, their `.grad` and the random state stay as they were.
    `f` may be a Module, or may ignore an argument and reach that Parameter through its layer.

    >>> minidl.gradcheck(lambda x: x.tanh() * x, [minidl.randn(3)], order=2)
    True
    """
    if not is_integer(order) or order < 1:
        raise ValueError(f"gradcheck: order must be an integer of 1 or more, got {order!r}")
    given = [inputs] if isinstance(inputs, Tensor | np.ndarray) else inputs
    arguments = [_as_leaf(x) for x in given]
    floats = {i: x for i, x in enumerate(arguments) if _is_float(x)}
    checked = {i: x for i, x in floats.items() if x.requires_grad} or floats
    if not checked:
        raise ValueError("gradcheck: at least one input must be a Tensor or an array of floats")
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if hasattr(f, "named_parameters") and hasattr(f, "named_buffers"):
        tensors += [x for _, x in (*f.named_parameters(), *f.named_buffers())]

    with snapshot(f, tensors), engine.enable_grad():
        for x in filter(_is_float, tensors):  # in place, so that a layer which owns x sees it
            x.adopt(x.data.astype(np.float64))
        for x in checked.values():
            x.requires_grad = True
        constants = {x: x.data for x in set(tensors) - set(checked.values())}

        def run() -> list[Tensor]:
            for x, array in constants.items():  # each run meets the same buffers
                x.adopt(array.copy())
            with snapshot():  # and the same random draws
                return _float_results(f(*arguments))

        probes = _probes(run, list(checked.values()), order)
        if fault := _first_fault(probes):
            involved = probes[: fault.order + fault.create_graph]
            report = _blame_an_op(involved) or _blame_f(fault, list(checked))
            raise GradcheckError(f"gradcheck: {report}")
    return True


def _as_leaf(x: Any) -> Any:
    if isinstance(x, Tensor) and x.record is not None:
        return Tensor(x, requires_grad=True, device=x.device)
    return Tensor(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.kind == "f"


def _float_results(output: Any) -> list[Tensor]:
    results = [y for _, y in leaves(output) if _is_float(y)]
    if not results:
        got = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"gradcheck: f must return one or more float Tensors, got {got}")
    return results


def _probes(run: Callable[[], list[Tensor]], variables: list[Tensor], order: int) -> list[Probe]:
    """A probe for each order: the second-order gradient is the gradient of the first."""
    probes = [Probe(run, variables)]
    while len(probes) < order:
        probes.append(probes[-1].derivative())
    return probes


def _first_fault(probes: Sequence[Probe]) -> Fault | None:
    """The first wrong element of the lowest wrong order, given a probe for each order."""
    for order, probe in enumerate(probes, start=1):
        # An op may have a second formula for when its gradient goes on the tape.
        for create_graph in (False, True) if order < len(probes) else (False,):
            for variable, gradient in enumerate(probe.backward(probe.weights, create_graph)):
                x, values = probe.variables[variable], gradient.numpy()
                if (index := probe.wrong_index(x, values, range(x.size))) is not None:
                    return Fault(probe, order, variable, values, index, create_graph)
    return None


def _blame_an_op(probes: list[Probe]) -> str | None:
    """Run each op again alone, and describe the first whose own gradient is wrong."""
    # A wrong second order comes from the first order of an op that some backward uses, or else
    # from the second order of an op in the forward pass.
    for order, probe in enumerate(reversed(probes), start=1):
        with Tracer(keeps_arrays=True) as tracer:
            probe.run()
        calls = {value.record: value for value in tracer.values if value.op and value.requires_grad}
        for number, call in enumerate(calls.values(), start=1):
            if report := _check_alone(call, order):
                place = "f" if probe is probes[0] else "f and its backward pass"
                return f"{type(call.op).__name__}, op {number} of {place}, {report}"
    return None


def _check_alone(call: Value, order: int) -> str | None:
    op = call.op
    assert op is not None
    device = op.backend.device
    inputs = [Tensor(np.asarray(x.array), None, x.requires_grad, device) for x in call.inputs]
    checked = {i: x for i, x in enumerate(inputs) if x.requires_grad}

    def run() -> list[Tensor]:
        with snapshot():
            output = op(*inputs)
        return _float_results(output[: -op.num_aux] if op.num_aux else output)

    fault = _first_fault(_probes(run, list(checked.values()), order))
    return fault.describe(list(checked), fault.cause_in_op(inputs)) if fault else None


def _blame_f(fault: Fault, positions: list[int]) -> str:
    cause = fault.cause_in_values() or (
        "every op is right alone, so a value leaves the tape between them, "
        "through .data, .numpy(), .item(), .detach() or no_grad"
    )
    return f"f {fault.describe(positions, cause)}"


# Measuring by finite differences


class Probe:
    """The number `sum(weights * run())`, as a function of the `variables` that `run` reads.

    With random weights, one backward pass through that number tests the whole Jacobian.
    """

    def __init__(self, run: Callable[[], Sequence[Tensor]], variables: Sequence[Tensor]) -> None:
        self.run, self.variables = run, variables
        self.result = self.evaluate().numpy()
        self.weights = _scattered(self.result.size, seed=len(variables))

    def evaluate(self) -> Tensor:
        """All the results, joined into one float64 vector."""
        return concatenate([y.flatten().astype(np.float64) for y in self.run()])

    def derivative(self) -> Probe:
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

    def slopes(self, x: Tensor, index: int) -> Values:
        """Each result's measured derivative to the left and to the right of one element of `x`."""
        move = np.zeros(x.size)
        move[index] = step = STEP * _scale(x)[index]
        return np.stack([-self.change(x, -move) / step, self.change(x, move) / step])

    def agrees(self, x: Tensor, gradient: Values, indices: range, step: float = STEP) -> bool:
        """Whether `gradient` predicts what happens when all of `indices` move a little at once."""
        direction = np.zeros(x.size)
        direction[indices] = _scattered(len(indices), seed=0) * _scale(x)[indices]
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


def _scattered(count: int, seed: int) -> Values:
    """Repeatable numbers of either sign. None is near zero, where it would hide a fault."""
    generator = np.random.default_rng(seed)
    signs: Values = generator.choice([-1, 1], count)
    return signs * generator.uniform(0.5, 1.5, count)


# Describing a fault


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
            measured = self.probe.weights @ self.probe.slopes(self.x, self.index).mean(axis=0)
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
        measured = self.probe.slopes(self.x, self.index).mean(axis=0)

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
        left, right = self.probe.slopes(self.x, self.index)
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
        derivative = self.probe.weights @ self.probe.slopes(self.x, largest).mean(axis=0)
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


def _element(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, shape)))


def _is_square(x: Tensor) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1

"""`gradcheck`: tests a function's gradients, and finds the op that is to blame for a wrong one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minidl import rng, tape
from minidl.finite_differences import Probe
from minidl.gradient_faults import Fault, first_fault
from minidl.tensor import Tensor
from minidl.window import is_integer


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

    with _borrowed(tensors, list(checked.values())) as reset, tape.enable_grad():

        def run() -> list[Tensor]:
            reset()
            return _float_results(f(*arguments))

        probes = _probes(run, list(checked.values()), order)
        if fault := first_fault(probes):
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
    results = [
        y for y in (output if isinstance(output, tuple | list) else [output]) if _is_float(y)
    ]
    if not results:
        got = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"gradcheck: f must return one or more float Tensors, got {got}")
    return results


@contextlib.contextmanager
def _borrowed(tensors: list[Tensor], variables: list[Tensor]) -> Iterator[Callable[[], None]]:
    """Let `tensors` hold float64 copies for a while, so that a layer which owns one sees the copy.

    Yields a function that undoes a run's side effects: random draws, and updates to buffers.
    """
    random_state = rng.get_rng_state()
    originals = {x: dict(vars(x)) for x in tensors}
    copies = {x: Tensor(x, "float64" if _is_float(x) else None, device=x.device) for x in tensors}

    def reset() -> None:
        rng.set_rng_state(random_state)
        for x in copies.keys() - set(variables):
            x.adopt(copies[x].data.copy())

    try:
        for x in variables:
            x.adopt(copies[x].data)
            x.requires_grad = True
        yield reset
    finally:
        rng.set_rng_state(random_state)
        for x, attributes in originals.items():
            x.__dict__ = attributes


def _probes(run: Callable[[], list[Tensor]], variables: list[Tensor], order: int) -> list[Probe]:
    """A probe for each order: the second-order gradient is the gradient of the first."""
    probes = [Probe(run, variables)]
    while len(probes) < order:
        probes.append(probes[-1].derivative())
    return probes


class _Calls(tape.Observer):
    """Keeps each recorded op, with copies of its inputs."""

    def __init__(self) -> None:
        self.calls: list[tuple[tape.Op, list[Tensor]]] = []

    def on_forward(self, record: tape.Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        if result.requires_grad and record.op is not None:
            copies = [Tensor(x, None, x.requires_grad, x.device) for x in inputs]
            self.calls.append((record.op, copies))


def _blame_an_op(probes: list[Probe]) -> str | None:
    """Run each op again alone, and describe the first whose own gradient is wrong."""
    # A wrong second order comes from the first order of an op that some backward uses, or else
    # from the second order of an op in the forward pass.
    for order, probe in enumerate(reversed(probes), start=1):
        with _Calls() as watched:
            probe.run()
        for number, (op, inputs) in enumerate(watched.calls, start=1):
            if report := _check_alone(op, inputs, order):
                place = "f" if probe is probes[0] else "f and its backward pass"
                return f"{type(op).__name__}, op {number} of {place}, {report}"
    return None


def _check_alone(op: tape.Op, inputs: list[Tensor], order: int) -> str | None:
    checked = {i: x for i, x in enumerate(inputs) if x.requires_grad}
    probes = _probes(lambda: [inputs[0].apply(op, *inputs[1:])], list(checked.values()), order)
    fault = first_fault(probes)
    return fault.describe(list(checked), fault.cause_in_op(inputs)) if fault else None


def _blame_f(fault: Fault, positions: list[int]) -> str:
    cause = fault.cause_in_values() or (
        "every op is right alone, so a value leaves the tape between them, "
        "through .data, .numpy(), .item(), .detach() or no_grad"
    )
    return f"f {fault.describe(positions, cause)}"

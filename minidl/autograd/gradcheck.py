"""`gradcheck`: tests a function's gradients, and finds the op that is to blame for a wrong one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl import tape
from minidl.autograd.diagnosis import Fault, first_fault
from minidl.autograd.finite_differences import Probe
from minidl.graph import Tracer, Value, snapshot
from minidl.shapes import is_integer
from minidl.tensor import Tensor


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

    with snapshot(f, tensors), tape.enable_grad():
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


def _probes(run: Callable[[], list[Tensor]], variables: list[Tensor], order: int) -> list[Probe]:
    """A probe for each order: the second-order gradient is the gradient of the first."""
    probes = [Probe(run, variables)]
    while len(probes) < order:
        probes.append(probes[-1].derivative())
    return probes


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

    probes = _probes(run, list(checked.values()), order)
    fault = first_fault(probes)
    return fault.describe(list(checked), fault.cause_in_op(inputs)) if fault else None


def _blame_f(fault: Fault, positions: list[int]) -> str:
    cause = fault.cause_in_values() or (
        "every op is right alone, so a value leaves the tape between them, "
        "through .data, .numpy(), .item(), .detach() or no_grad"
    )
    return f"f {fault.describe(positions, cause)}"

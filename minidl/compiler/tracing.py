"""Runs a forward pass for the planner, and stops at anything that a plan could not repeat."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from minidl._support.containers import WeakIdDict
from minidl.compiler.guards import Attributes
from minidl.compiler.nesting import flatten, unflatten
from minidl.compiler.snapshot import snapshot
from minidl.compiler.tracer import Tracer, Value, users_line
from minidl.core import engine, rng
from minidl.core.backends import get_backend, use_backend
from minidl.core.checks import owner_of
from minidl.core.engine import Op, Record
from minidl.core.observers import BackwardStep
from minidl.core.ops.elementwise import Dropout
from minidl.core.tensor import Tensor
from minidl.nn import Module


class Obstacle(BaseException):
    """Why the model must run op by op. It is no Exception, so that `forward` cannot catch it."""


@dataclass(eq=False)
class Node:
    """One step of a trace: `results = function(*inputs)`. The function is mostly an Op."""

    function: Callable[..., Any]
    inputs: Sequence[Value]
    results: Sequence[Value]
    is_recorded: bool = False  # whether it ran with gradients enabled

    @property
    def name(self) -> str:
        """What a plan calls it."""
        return getattr(self.function, "__name__", type(self.function).__name__)


@dataclass
class Trace:
    """The `nodes` that lead from the `arguments` and the `held` tensors to the `outputs`."""

    arguments: list[Value]
    held: dict[Value, Tensor]  # parameters, buffers and constants
    nodes: list[Node]
    effects: list[Node]  # such as BatchNorm's update of its running statistics
    outputs: list[Value]
    structure: Hashable  # in which `forward` returns the outputs


def trace(
    model: Module, attributes: Attributes, structure: Hashable, tensors: list[Tensor]
) -> Trace:
    """Run `model` on copies of `tensors`, which stand in the `structure` of `(args, kwargs)`."""
    before, states = attributes.key(), (random.getstate(), np.random.get_state())  # noqa: NPY002
    # The tracer stops before any write to a tensor. Numba would link each op just for this pass.
    backend = "numpy" if get_backend().device == "cpu" else get_backend()
    with snapshot(model, tensors=False), use_backend(backend), np.errstate(all="ignore"):
        tracer, copies = _Tracer(), [x.copy() for x in tensors]
        arguments = [tracer.add(x, f"input{i}") for i, x in enumerate(copies)]
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            tracer.held[tracer.add(x, name)] = x
        args, kwargs = unflatten(structure, iter(copies))
        try:
            with tracer:
                result = model(*args, **kwargs)
        finally:
            has_drawn = _put_back(*states)
        if has_drawn or tracer.random_state != rng.get_rng_state():
            raise Obstacle(_DRAWS)
        if not attributes.are_current() or attributes.key() != before:
            raise Obstacle("forward changes an attribute of the model")
        results: list[Tensor] = []
        try:
            returned = flatten(result, results)
        except TypeError as error:
            raise Obstacle(f"forward returns {error}") from None
        outputs = [tracer.value_of(y) for y in results]
    if any(y in tracer.held and not y.name for y in outputs):
        raise Obstacle("forward returns a tensor that no op has made")
    for value in tracer.values:
        value.record = None  # with all that it saved
    return Trace(arguments, tracer.held, tracer.nodes, tracer.effects, outputs, returned)


_DRAWS = "forward draws random numbers, other than for dropout"


def _put_back(python_state: Any, numpy_state: Any) -> bool:
    """Restore Python's and NumPy's global generators. Returns whether either had been used."""
    now = np.random.get_state()  # noqa: NPY002
    has_drawn = random.getstate() != python_state or not all(map(np.array_equal, now, numpy_state))
    random.setstate(python_state)
    np.random.set_state(numpy_state)  # noqa: NPY002
    return has_drawn


class _Tracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.held: dict[Value, Tensor] = {}
        self.nodes: list[Node] = []
        self.effects: list[Node] = []
        self.random_state, self._backend = rng.get_rng_state(), get_backend()
        self._by_array: WeakIdDict[Value] = WeakIdDict()
        self._views: WeakIdDict[int] = WeakIdDict()  # how many values lie in an array's memory

    def add(self, tensor: Tensor, name: str = "") -> Value:
        value, owner = super().add(tensor, name), owner_of(tensor._data)
        self._by_array[tensor._data] = value
        self._views[owner] = (self._views.get(owner) or 0) + 1
        return value

    def value_of(self, tensor: Tensor) -> Value:
        value, same_array = self._known.get(tensor), self._by_array.get(tensor._data)
        if value is None:
            value = self.add(tensor)
            if same_array is None:
                self.held[value] = tensor
            else:
                value.requires_grad = False
                self.nodes.append(Node(Tensor.detach, [same_array], [value]))
        if value.requires_grad != tensor.requires_grad:
            self._stop("changes requires_grad")
        if value in self.held and any(value in effect.inputs for effect in self.effects):
            self._stop("uses running statistics that it has just updated")
        return value

    def on_call(self, record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        op = record.op
        assert op is not None
        self._check_draws(op)
        if op.backend is not self._backend:
            self._stop("chooses a backend or a device")
        super().on_call(record, inputs, results)
        made = self.values[-len(results) :]
        self.nodes.append(Node(op, made[0].inputs, made, engine.grad_mode.is_enabled))

    def _check_draws(self, op: Op) -> None:
        """Dropout draws one seed, as it will in a plan. Any other draw would be frozen."""
        state = rng.get_rng_state()
        if isinstance(op, Dropout):
            rng.set_rng_state(self.random_state)
            rng.draw_seed()
            self.random_state = rng.get_rng_state()
        if state != self.random_state:
            raise Obstacle(_DRAWS)

    def takes_effect(self, effect: Callable[..., None], tensors: Sequence[Tensor]) -> bool:
        values = [self._known.get(x) for x in tensors]
        if not all(value and (value.name or value.op) for value in values):
            self._stop("updates statistics that are no buffers of the model")
        self.effects.append(Node(effect, [value for value in values if value], []))
        return True

    def on_access(self, tensor: Tensor, update: Tensor | None) -> None:
        """`y += z` can be read as `y = y + z`, if nothing else lies in the memory of `y`."""
        if update is None:
            self._stop("reads a tensor's value, or hooks into its gradient")
        old = self._known.get(tensor)
        is_alone = self._views.get(owner_of(tensor._data)) == 1
        if not (old and old.op and is_alone and update.dtype == tensor.dtype):
            self._stop("changes a tensor in place")
        self._known[tensor] = self._by_array[tensor._data] = self.value_of(update)

    def on_backward(self, step: BackwardStep) -> None:
        self._stop("runs a backward pass")

    def _stop(self, reason: str) -> NoReturn:
        raise Obstacle(f"forward {reason} ({users_line().place})")

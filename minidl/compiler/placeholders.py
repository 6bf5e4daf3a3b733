"""Runs a function on placeholders: tensors whose ops are recorded now, and computed later.

The function's own Python runs as always, exactly once. Only the arithmetic waits, until the
function returns or needs a value. So whatever it reads or changes, it means what it meant before.
"""

from __future__ import annotations

import copy
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from minidl.backend.base import Backend
from minidl.backend.program import Variable
from minidl.compiler.lowering import Lowering
from minidl.compiler.tracer import users_line
from minidl.core import DType, Operand, Shape, Tensor, observers, owner_of
from minidl.core.backends import backend_for, get_backend, thread_choice
from minidl.core.engine import Grads, Op, Record, grad_mode, no_grad
from minidl.core.ops import arithmetic, elementwise, movement

if TYPE_CHECKING:
    from minidl.compiler.compiled import Planner
    from minidl.compiler.plan import Plan

Type: TypeAlias = tuple[Shape, DType, bool]  # with whether it requires a gradient
Effect: TypeAlias = tuple[Callable[..., None], list["Tensor | int"]]


class Detach(Op):
    """`Tensor.detach` as an op, so that it can be recorded."""

    def forward(self, x: Any) -> Any:
        return x


_VIEWS = {Detach, movement.Reshape, movement.Transpose, movement.BroadcastTo, movement.Index}
# These may refuse a value, and `forward` must get that error at the right moment.
_CHECKING = {elementwise.Bounded, elementwise.Move, movement.Take, movement.Put, arithmetic.Power}


@dataclass(eq=False)
class Signature:
    """An op with the types that go in and come out. There is one object for all equal calls."""

    op: Op
    inputs: Sequence[Type]
    results: Sequence[Type]
    returns_tuple: bool

    @staticmethod
    def of(op: Op, types: Sequence[Type], backend: Backend) -> Signature | None:
        """What `op` would give, without running it. None if it cannot wait."""
        if type(op) in _CHECKING or not _is_our_op(op):
            return None
        op, operands = copy.copy(op), [Variable(shape, dtype=dtype) for shape, dtype, _ in types]
        try:
            output = Lowering(backend).lower(op, operands)
        except Exception:  # it will fail again when it runs, with the usual message
            return None
        results = output if isinstance(output, tuple) else (output,)
        is_recorded = grad_mode.is_enabled and any(needs_grad for _, _, needs_grad in types)
        if is_recorded and len(results) - op.num_aux > 1:
            return None
        flags = [is_recorded and results[0].dtype.kind == "f"] + [False] * (len(results) - 1)
        result_types = [(y.shape, y.dtype, flag) for y, flag in zip(results, flags, strict=True)]
        return Signature(op, types, result_types, isinstance(output, tuple))


def is_ours(*functions: Any) -> bool:
    """Whether minidl itself defines these functions or methods. Ours depend on nothing hidden."""
    homes = [getattr(function, "__globals__", {}).get("__name__", "") for function in functions]
    return all(home.startswith("minidl.") for home in homes)


def _is_our_op(op: Op) -> bool:
    return type(op).__module__.startswith("minidl.") and is_ours(op.forward, op.backward)


class Placeholder(Tensor):
    """A result that has only its type so far. Once it is computed, it turns into a plain Tensor."""

    _recorder: Recorder | None
    _slot: int
    _type: Type
    _is_shared = False  # whether it is a view, or has one

    shape = property(lambda self: self._type[0])
    dtype = property(lambda self: self._type[1])
    ndim = property(lambda self: len(self._type[0]))
    size = property(lambda self: math.prod(self._type[0]))
    device = property(lambda self: self._recorder.backend.device)
    backend = property(lambda self: backend_for(self.device))

    def _computed(self, reason: str = "reads a tensor's value") -> Tensor:
        if self._recorder is not None:
            self._recorder.flush(reason)
        if type(self) is Placeholder:
            raise RuntimeError("this tensor was never computed, as the call that made it failed")
        return self

    _data = property(lambda self: self._computed()._data)

    @property
    def record(self) -> Record | None:  # type: ignore[override]
        if self._recorder is not None and self._recorder.is_flushing:
            return None  # a plan is looking for the names of the model's parameters
        return self._computed("needs a tensor's place on the tape").record

    def __len__(self) -> int:
        return len(np.empty(self.shape, []))

    def detach(self) -> Tensor:
        with no_grad():
            return self.apply(Detach())

    def _update(self, operation: Callable[[Tensor, Operand], Tensor], other: Operand) -> Tensor:
        """`y += z` can be read as `y = y + z`, if nothing else lies in the memory of `y`."""
        result: Any = operation(self, other)
        if self.requires_grad or result.requires_grad:
            return result  # type: ignore[no-any-return]
        is_pending = type(self) is Placeholder and type(result) is Placeholder
        if not (is_pending and self._recorder and result._type == self._type) or self._is_shared:
            return Tensor._update(self, lambda *_: result, other)
        results = self._recorder.results
        results[self._slot], results[result._slot] = results[result._slot], results[self._slot]
        self._slot = result._slot
        return self

    def __copy__(self) -> Tensor:
        return copy.copy(self._computed())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._computed().__reduce_ex__(protocol)

    def become(self, tensor: Tensor) -> None:
        """Turn into `tensor`, for everyone who holds this object."""
        attributes = vars(self)
        attributes.update(vars(tensor))
        self.__class__ = Tensor  # type: ignore[assignment]
        for name in ("_recorder", "_slot", "_type", "_is_shared"):
            attributes.pop(name, None)


class Recorder(observers.Observer):
    """Records the ops of one call, and has the planner run them when their values are needed.

    An op's inputs are known by their slots: -1, -2 and so on for the `inputs` from outside, and 0,
    1 and so on for the `results`. A graph break computes all that is pending, and starts afresh.
    """

    def __init__(self, planner: Planner, backend: Backend) -> None:
        self.planner, self.backend, self.errors = planner, backend, np.geterr()
        self.plans: list[Plan] = []  # that ran so far
        self.reason = ""  # the cause of the first graph break
        self.is_flushing = self.has_planned = False
        self.is_pure = True  # whether nothing but recorded ops and effects has happened
        self._lock = threading.RLock()  # `forward` may hand a placeholder to another thread
        self._start()

    def _start(self) -> None:
        self.ops: list[tuple[Signature, tuple[int, ...]]] = []
        self.inputs: list[Tensor] = []
        self.results: list[weakref.ref[Placeholder]] = []
        self.effects: list[Effect] = []
        self._slots: dict[int, int] = {}  # by the id of an input
        self._written: set[int] = set()  # the ids of the arrays that the effects will change

    def defer(self, op: Op, inputs: Sequence[Tensor]) -> Any:
        with self._lock:
            if reason := self._obstacle():
                return self.flush(reason)
            types = self._types(inputs)
            if types is None or (signature := self.planner.signature(op, types)) is None:
                return self._run_alone(op, inputs)
            self.ops.append((signature, tuple(map(self._slot, inputs))))
            results = list(map(self._placeholder, signature.results))
            for x in (inputs[0], results[0]) if type(op) in _VIEWS else ():
                if type(x) is Placeholder:
                    x._is_shared = True
            return tuple(results) if signature.returns_tuple else results[0]

    def _is_own(self, x: Any) -> TypeGuard[Placeholder]:
        return type(x) is Placeholder and x._recorder is self

    def _obstacle(self) -> str:
        if len(observers.state.active) > 1:
            return "starts a Tape or another observer"
        is_as_before = get_backend() is self.backend and np.geterr() == self.errors
        return "" if is_as_before else "chooses a backend, or NumPy's handling of errors"

    def _types(self, inputs: Sequence[Tensor]) -> tuple[Type, ...] | None:
        """None if an input lives on another device."""
        types = []
        for x in inputs:
            if self._is_own(x):
                types.append(x._type)
                continue
            array = x._data
            if not isinstance(array, self.backend.xp.ndarray):
                return None
            if self._written and id(owner_of(array)) in self._written:
                self.flush("uses running statistics that it has just updated")
            types.append((array.shape, array.dtype, x._requires_grad))
        return tuple(types)

    def _slot(self, x: Tensor) -> int:
        if type(x) is Placeholder:
            return x._slot
        if id(x) not in self._slots:
            self.inputs.append(x)
            self._slots[id(x)] = -len(self.inputs)
        return self._slots[id(x)]

    def _placeholder(self, kind: Type) -> Placeholder:
        y = object.__new__(Placeholder)
        y._recorder, y._slot, y._type, y._requires_grad = self, len(self.results), kind, kind[2]
        self.results.append(weakref.ref(y))
        return y

    def _run_alone(self, op: Op, inputs: Sequence[Tensor]) -> None:
        """The engine will now run `op`, which needs its inputs' values."""
        self.is_pure = False
        if any(type(x) is Placeholder for x in inputs):
            self.flush()
        self.plans.append(self.planner.alone(op))

    def on_call(self, record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if record.op and not _is_our_op(record.op) and len(observers.state.active) == 1:
            record.__class__ = _UsersRecord
            vars(record)["planner"] = self.planner

    def on_access(self, tensor: Tensor, update: Tensor | None) -> None:
        self.is_pure = False
        memory = id(owner_of(tensor._data))  # which computes a placeholder
        if memory in self._written or any(memory == id(owner_of(x._data)) for x in self.inputs):
            self.flush("reads a tensor's value, or changes a tensor in place")

    def takes_effect(self, effect: Callable[..., None], tensors: Sequence[Tensor]) -> bool:
        with self._lock:
            if len(observers.state.active) > 1:
                self.flush("starts a Tape or another observer")
                return False
            self._written.update(id(owner_of(x._data)) for x in tensors if not self._is_own(x))
            self.effects.append((effect, [x._slot if self._is_own(x) else x for x in tensors]))
            return True

    def flush(self, reason: str = "", is_last: bool = False) -> None:
        """Compute the placeholders that anyone still holds, and let the effects happen."""
        with self._lock:
            self.is_pure &= is_last
            if self.is_flushing or not (self.ops or self.effects):
                return
            if reason and not self.reason:
                self.reason = f"forward {reason} ({users_line().place})"
            held = {slot: y for slot, ref in enumerate(self.results) if (y := ref()) is not None}
            previous = observers.state.active, thread_choice.backend
            observers.state.active, thread_choice.backend, self.is_flushing = (), self.backend, True
            try:
                computed = self.planner.compute(self, held)
                for slot in list(held):
                    held.pop(slot).become(computed[slot])
            finally:
                (observers.state.active, thread_choice.backend), self.is_flushing = previous, False
                for y in held.values():
                    y._recorder = None
                if not is_last:
                    self._start()


class _UsersRecord(Record):
    """The record of a user's op. Its `backward` is a user's Python, so it runs on placeholders."""

    planner: Planner

    def vjp(self, result_grads: Grads, wanted: Sequence[bool] | None = None) -> Grads:
        if grad_mode.is_enabled:  # a second derivative may follow
            return super().vjp(result_grads, wanted)
        return cast(Grads, self.planner.run_backward(self.name, super().vjp, result_grads, wanted))

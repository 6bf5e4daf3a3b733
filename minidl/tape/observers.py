"""Watching the tape. Tracing, `Tape`, `summary` and `detect_anomaly` all build on this."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from minidl.tape.engine import Grads, Node, Record

if TYPE_CHECKING:
    from minidl.tape.op import Op
    from minidl.tensor import Tensor


class Step(NamedTuple):
    """One record's turn in a backward pass: the gradients that came in and that went out."""

    record: Record
    result_grads: Grads
    input_grads: Grads

    @property
    def grad(self) -> Tensor:
        """The gradient of the first result that has one."""
        return next(grad for grad in self.result_grads if grad is not None)


class Observer:
    """Sees the ops that this thread runs inside its `with` block, with or without gradients."""

    def on_call(self, record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Called after each op."""
        for result in results[: len(record.result_types)]:
            self.on_forward(record, inputs, result)

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        """Called after each op, for each result that is not auxiliary."""

    def on_backward(self, step: Step) -> None:
        """Called after each record's turn in a backward pass."""

    def on_start(self) -> None:
        """Called before a backward pass through a record that this observer follows."""

    def on_finish(self, totals: Mapping[Node, Tensor]) -> None:
        """Called after such a pass, with the gradients of its targets."""

    def follow(self, record: Record) -> None:
        """See the backward passes through `record` from now on, without any `with` block."""
        vars(record).setdefault("_followers", []).append(weakref.ref(self))

    def on_access(self, tensor: Tensor, update: Tensor | None) -> None:
        """Called before anything but an op uses `tensor`'s elements, or `+=` stores an `update`."""

    def takes_effect(self, effect: Callable[..., None], tensors: Sequence[Tensor]) -> bool:
        """Called before a `side_effect`, which does not happen if this returns True."""
        return False

    def __enter__(self) -> Self:
        state.active = (*state.active, self)
        return self

    def __exit__(self, *_: object) -> None:
        state.active = tuple(other for other in state.active if other is not self)


class _State(threading.local):
    active: tuple[Observer, ...] = ()


state = _State()


def notify(op: Op, inputs: Sequence[Tensor], output: Tensor | tuple[Tensor, ...]) -> None:
    """Show one call to the observers. It gets a record even if no gradient flows."""
    results = output if isinstance(output, tuple) else (output,)
    record = next((y.record for y in results if y.record), None) or Record(op, inputs, results)
    for observer in state.active:
        observer.on_call(record, inputs, results)


def followers(records: Iterable[Record]) -> set[Observer]:
    """The observers that follow any of `records`, and are still alive."""
    found = {follower() for record in records for follower in getattr(record, "_followers", ())}
    return found - {None}


def access(tensor: Tensor, update: Tensor | None = None) -> None:
    """Tell the observers that the tape is about to be bypassed."""
    for observer in state.active:
        observer.on_access(tensor, update)


def side_effect(effect: Callable[..., None], *tensors: Tensor) -> None:
    """`effect(*tensors)`, which changes them off the tape. A trace can repeat it as one step."""
    if not any(observer.takes_effect(effect, tensors) for observer in state.active):
        effect(*tensors)

"""Watching the tape: observers see every op, and hooks see one tensor's gradient.

The compiler, the exporter, `Tape`, `summary` and `detect_anomaly` are all built on an Observer.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from minidl.core.checks import is_tensor

if TYPE_CHECKING:
    from minidl.core.engine import Grads, Node, Op, Record
    from minidl.core.tensor import Tensor


class BackwardStep(NamedTuple):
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

    def on_backward(self, step: BackwardStep) -> None:
        """Called after each record's turn in a backward pass."""

    def on_start(self) -> None:
        """Called before a backward pass through a record that this observer follows."""

    def on_finish(self, totals: Mapping[Node, Tensor]) -> None:
        """Called after such a pass, with the gradients of its targets."""

    def follow(self, record: Record) -> None:
        """See the backward passes through `record` from now on, without any `with` block."""
        record.followers = (*record.followers, weakref.ref(self))

    def defer(self, op: Op, inputs: Sequence[Tensor]) -> Any:
        """Called before each op, which does not run if this returns results in its place."""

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


def notify(record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Show one call of an op to the observers. It has a record even if no gradient flows."""
    for observer in state.active:
        observer.on_call(record, inputs, results)


def deferred(op: Op, inputs: Sequence[Tensor]) -> Any:
    """The results that an observer gives in place of running `op`, or None."""
    for observer in state.active:
        if (results := observer.defer(op, inputs)) is not None:
            return results
    return None


def access(tensor: Tensor, update: Tensor | None = None) -> None:
    """Tell the observers that the tape is about to be bypassed."""
    for observer in state.active:
        observer.on_access(tensor, update)


def side_effect(effect: Callable[..., None], *tensors: Tensor) -> None:
    """`effect(*tensors)`, which changes them off the tape. A compiled model can put it off."""
    if not any(observer.takes_effect(effect, tensors) for observer in state.active):
        effect(*tensors)


@dataclass(eq=False)
class Hook(AbstractContextManager["Hook"]):
    """A hook on a gradient. `remove` takes it off, and so does leaving a `with` block."""

    function: Callable[[Tensor], Any] | None = None
    retains: weakref.ref[Tensor] | None = None  # a tensor that wants this gradient as its `.grad`

    def remove(self) -> None:
        """Stop calling this hook."""
        self.function = None

    def __exit__(self, *_: object) -> None:
        self.remove()


def add_hook(tensor: Tensor, hook: Hook) -> Hook:
    """Attach `hook` to the leaf or the record, either of which may outlive a recorded `tensor`."""
    if tensor.node is None:
        raise RuntimeError("this tensor gets no gradient: it has requires_grad=False")
    access(tensor)
    holder = tensor.record or tensor
    earlier = holder._hooks.get(tensor._position, ())
    in_use = [other for other in earlier if other.function or other.retains]
    holder._hooks = {**holder._hooks, tensor._position: [*in_use, hook]}
    return hook


def call_hooks(hooks: list[Hook], grad: Tensor) -> Tensor:
    """`grad` after the hooks have seen it."""
    for function in [hook.function for hook in hooks if hook.function]:
        own = grad.copy()  # other tensors may have been handed the same gradient
        changed = function(own)
        if changed is not None and not (is_tensor(changed) and changed.shape == grad.shape):
            got = f"shape {changed.shape}" if is_tensor(changed) else type(changed).__name__
            raise TypeError(f"a hook must return None or a Tensor of shape {grad.shape}, got {got}")
        grad = own if changed is None else changed.astype(grad.dtype)
    return grad

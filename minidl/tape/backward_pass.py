"""The housekeeping around `backpropagate`: pruning, modes, hooks, freeing, and filling `.grad`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from minidl.backend.selection import thread_choice
from minidl.forking import fork_safe
from minidl.tape import grad_mode, hooks, observers
from minidl.tape.engine import Grads, Node, Record, backpropagate, topological_order

if TYPE_CHECKING:
    from minidl.tensor import Tensor

_grad_lock = fork_safe(threading.Lock())  # two threads may add to one leaf's gradient


class BackwardPass:
    """One pass from the gradients in `grads` to the `targets`, by default all the leaves."""

    def __init__(
        self,
        grads: dict[Node, Tensor],
        targets: Collection[Node] = (),
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        self.grads, self.targets, self.create_graph = grads, set(targets), create_graph
        self.retain_graph = retain_graph or create_graph
        self.totals: dict[Node, Tensor] = {}  # the gradients that are complete and wanted
        self.wanted: dict[Record, list[bool] | None] = {}  # which inputs lead to a target
        for record in topological_order(grads):
            wanted = list(map(self._leads_to_target, record.sources)) if targets else None
            if wanted is None or any(wanted):
                self.wanted[record] = wanted
                _check_not_freed(record)
        self._followers = observers.followers(self.wanted)
        for follower in self._followers:
            follower.on_start()

    def _leads_to_target(self, node: Node | None) -> bool:
        return node in self.targets or (isinstance(node, tuple) and node[0] in self.wanted)

    def run(self) -> dict[Node, Tensor]:
        """Backpropagate, and return the gradients of the targets."""
        self.go_through(list(self.wanted))
        return self.finish()

    def go_through(self, records: Sequence[Record]) -> None:
        """Backpropagate through some of the records."""
        with self._modes():
            backpropagate(records, self.grads, self._vjp)

    def finish(self) -> dict[Node, Tensor]:
        """The gradients of the targets, once every record has had its turn."""
        with self._modes():
            for node, grad in self.grads.items():
                self.totals[node] = self._complete(node, grad)
        for follower in self._followers:
            follower.on_finish(self.totals)
        return self.totals

    def on_step(self, step: observers.Step) -> None:
        """Show one record's turn to the observers."""
        for observer in (*self._observers, *self._followers):
            observer.on_backward(step)

    def _vjp(self, record: Record, result_grads: Grads) -> Grads:
        assert record.op is not None
        input_grads: Grads = [None] * len(record.sources)
        if any(grad is not None for grad in result_grads):
            thread_choice.backend = record.op.backend  # a gradient runs where its op ran
            result_grads = [
                None if grad is None else self._complete((record, position), grad)
                for position, grad in enumerate(result_grads)
            ]
            input_grads = record.vjp(result_grads, self.wanted[record])
            self.on_step(observers.Step(record, result_grads, input_grads))
        if not self.retain_graph:
            free(record)
        return input_grads

    def _complete(self, node: Node, grad: Tensor) -> Tensor:
        """All the contributions to `grad` are in: call the hooks, and keep it if it is wanted."""
        if attached := hooks.on(node):
            grad = hooks.call(attached, grad)
            for tensor in [hook.retains() for hook in attached if hook.retains]:
                if tensor is not None:
                    self.totals[tensor] = grad
        if node in self.targets:
            self.totals[node] = grad
        return grad

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        """The gradients' own ops are recorded and observed only with `create_graph`."""
        mode, watching = grad_mode.state, observers.state
        previous = thread_choice.backend, mode.is_enabled, watching.active
        self._observers, mode.is_enabled = watching.active, self.create_graph
        watching.active = watching.active if self.create_graph else ()
        try:
            yield
        finally:
            thread_choice.backend, mode.is_enabled, watching.active = previous


def accumulate(totals: dict[Node, Tensor]) -> None:
    """Add the gradients that a backward pass returned to their tensors' `.grad`."""
    with _grad_lock:
        for tensor, grad in totals.items():
            assert not isinstance(tensor, tuple)
            # Its own memory: an op such as Add hands one gradient to several inputs.
            is_own = tensor.grad is None and vars(grad).pop("_is_fresh", False)
            total = grad._data if is_own else tensor.backend.copy(grad._data)
            if tensor.grad is not None:
                total += tensor.grad._data
            tensor.grad = tensor.wrap(total)


def free(record: Record) -> None:
    """Let go of what `record` saved. No pass can go through it afterwards."""
    record.op, record.saved = None, ()


def _check_not_freed(record: Record) -> None:
    if record.op is None:
        raise RuntimeError(
            f"backward: an earlier backward pass has freed the record of {record.name}. "
            "Run the forward pass again, or give the earlier pass retain_graph=True"
        )

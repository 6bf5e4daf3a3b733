"""Reverse-mode automatic differentiation: record the ops going forward, then backpropagate.

A result holds the record of the op that made it, and a record points to where its inputs came
from. Together the records are the computation graph, or tape. There is no global list, so whatever
nobody holds is freed at once.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from minidl._support.forking import fork_safe
from minidl.core import checks, observers
from minidl.core.backends import backend_of, thread_choice
from minidl.core.shapes import Shape

if TYPE_CHECKING:
    from minidl.backend.base import Backend
    from minidl.core.tensor import Tensor

# Where a gradient goes: to a leaf, which no op made, or to a record's result at some position.
Node: TypeAlias = "Tensor | tuple[Record, int]"
Grads: TypeAlias = "Sequence[Tensor | None]"


class Op:
    """One differentiable step: `forward` on arrays, with its gradient in `backward`.

    An op's attributes are its settings. What it needs of one call, the tape keeps for it: `saves`
    says whether `backward` is handed the "inputs", the "result", the inputs' "shapes" or "nothing".
    The last `num_aux` results are auxiliary: they have no gradient, and `backward` is handed them
    last. `is_elementwise` says that each element of the result depends only on the same element of
    each broadcast input.

    >>> class Square(minidl.Op):
    ...     def forward(self, x):
    ...         return x * x
    ...     def backward(self, grad, x):
    ...         return 2 * x * grad
    >>> x = minidl.tensor(3.0, requires_grad=True)
    >>> Square()(x).backward()
    >>> x.grad.item()
    6.0
    """

    saves: ClassVar[Literal["inputs", "result", "shapes", "nothing"]] = "inputs"
    num_aux = 0
    is_elementwise: ClassVar[bool] = False
    backend: Backend  # set just before `forward` runs

    @property
    def xp(self) -> Any:
        """The array module for `forward`: NumPy or CuPy."""
        return self.backend.xp

    def forward(self, *arrays: Any, **_: Any) -> Any:
        """Compute an array, or a tuple of arrays, from the inputs' arrays without changing them."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def backward(self, *tensors: Any, **_: Any) -> Any:
        """The vector-Jacobian product: from `(grad, *saved)`, a gradient for each input.

        `grad` is the result's gradient, or a tuple of them for several results. Return Tensors,
        None for no gradient, or functions that are called only if their gradient is needed. The
        tape sums away axes that were broadcast. Use Tensor operations, so that the gradient can
        itself be differentiated.
        """
        raise NotImplementedError(f"{type(self).__name__} must define backward to be trained")

    def __call__(self, *inputs: Any) -> Any:
        """Run this op on the tape. Numbers and plain arrays may stand among the Tensors."""
        like = next(filter(checks.is_tensor, inputs), None)
        if like is None:
            raise TypeError(f"{type(self).__name__}: needs a Tensor. Make one with minidl.tensor")
        return like._operand(inputs[0]).apply(self, *inputs[1:])

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle takes the settings, and leaves the backend of the last call."""
        return {name: value for name, value in vars(self).items() if name != "backend"}


# Going forward


def run(op: Op, inputs: Sequence[Tensor]) -> Any:
    """The forward pass of one op. If an input needs a gradient, the result gets a record."""
    if observers.state.active and (promised := observers.deferred(op, inputs)) is not None:
        return promised  # inside a compiled model, which will run its ops together
    checks.check_devices(type(op).__name__, inputs)
    if hasattr(op, "backend"):  # an earlier record holds this op, with that call's backend
        op = copy.copy(op)
    op.backend = backend_of(inputs[0]._data)

    try:
        output = op.forward(*[x._data for x in inputs])
    except (ValueError, IndexError) as error:
        checks.raise_with_shapes(error, op, inputs)
    results = [inputs[0].wrap(array) for array in checks.arrays_of(op, output)]

    if grad_mode.is_enabled and any(x.requires_grad for x in inputs):
        Record(op, inputs, results).attach(inputs, results)
    if observers.state.active:
        record = next((y.record for y in results if y.record), None)
        observers.notify(record or Record(op, inputs, results), inputs, results)
    return tuple(results) if isinstance(output, tuple) else results[0]


class Record:
    """One call of an op: a vertex of the graph, with what its gradient will need."""

    saved: Sequence[Tensor] = ()
    followers: Sequence[weakref.ref[observers.Observer]] = ()  # of the backward passes through it
    _hooks: Mapping[int, list[observers.Hook]] = MappingProxyType({})  # by the result's position

    def __init__(self, op: Op, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.time = next(checks.clock)
        self.name = type(op).__name__
        self.op: Op | None = op  # None once a backward pass has freed this record
        self.sources = [x.node for x in inputs]
        self.input_types = [(x.shape, x.dtype) for x in inputs]
        self.result_types = [(y.shape, y.dtype) for y in results[: -op.num_aux or None]]

    def attach(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Save what the op asks for, and let the results point here."""
        assert self.op is not None
        count = len(self.result_types)  # the others are auxiliary
        if self.op.saves == "inputs":
            self.saved = inputs
        elif self.op.saves == "result":  # detached, since the results will hold this record
            self.saved = [y.detach() for y in results[:count]]
        self.saved = [*self.saved, *results[count:]]
        for position, y in enumerate(results[:count]):
            if y.dtype.kind == "f":
                y._record_as(self, position)

    def vjp(self, result_grads: Grads, wanted: Sequence[bool] | None = None) -> Grads:
        """The vector-Jacobian product: the inputs' gradients, given those of the results."""
        assert self.op is not None
        grad = checks.incoming(self, result_grads)
        returned = self.op.backward(grad, *checks.saved_values(self))
        input_grads = checks.outgoing(self, returned, wanted)
        return [
            None if grad is None else unbroadcast(grad, shape).astype(dtype)
            for grad, (shape, dtype) in zip(input_grads, self.input_types, strict=True)
        ]

    def free(self) -> None:
        """Let go of what was saved. No backward pass can go through this record afterwards."""
        self.op, self.saved = None, ()


class _GradMode(threading.local):
    is_enabled = True  # whether this thread's ops are recorded


grad_mode = _GradMode()


@contextlib.contextmanager
def recording(is_enabled: bool) -> Iterator[None]:
    """Record this thread's ops, or do not, inside a `with` block."""
    previous, grad_mode.is_enabled = grad_mode.is_enabled, is_enabled
    try:
        yield
    finally:
        grad_mode.is_enabled = previous


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """Record nothing for backward in this thread, inside a `with` block or a decorated function."""
    return recording(False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """Record again, inside `no_grad`."""
    return recording(True)


# Going backward


def topological_order(roots: Iterable[Node]) -> list[Record]:
    """The records that the roots depend on, each after the records that made its inputs."""
    records: set[Record] = set()
    unvisited: list[Node | None] = list(roots)
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, tuple) and node[0] not in records:
            records.add(node[0])
            unvisited += node[0].sources
    return sorted(records, key=lambda record: record.time)  # an input is older than its result


def backpropagate(
    records: Sequence[Record],
    grads: dict[Node, Tensor],
    vjp: Callable[[Record, Grads], Grads] = Record.vjp,
) -> None:
    """Apply the chain rule to each record, in reverse topological order.

    `grads` starts with the gradient of the loss, which is 1, and ends with those of the leaves.
    """
    for record in reversed(records):
        # Every op that used these results has had its turn, so their gradients are complete.
        result_grads = [grads.pop((record, i), None) for i in range(len(record.result_types))]
        for source, grad in zip(record.sources, vjp(record, result_grads), strict=True):
            if source is not None and grad is not None:
                # A value that was used several times gets the sum of its gradient contributions.
                grads[source] = grads[source] + grad if source in grads else grad


def unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    """An element that broadcasting used in many places gets the sum of their gradients."""
    if grad.shape == shape:
        return grad
    aligned = (1,) * (grad.ndim - len(shape)) + shape
    repeated = [axis for axis in range(grad.ndim) if aligned[axis] != grad.shape[axis]]
    return grad.sum(repeated).reshape(shape)


_grad_lock = fork_safe(threading.Lock())  # two threads may add to one leaf's gradient


def accumulate(grads: dict[Node, Tensor]) -> None:
    """Add the gradients that a backward pass returned to their tensors' `.grad`."""
    with _grad_lock:
        for tensor, grad in grads.items():
            assert not isinstance(tensor, tuple)
            # `.grad` needs memory of its own: Add hands one gradient to both of its inputs.
            if tensor.grad is None:
                total = tensor.backend.unshared(grad._data)
            else:
                total = tensor.backend.copy(grad._data)
                total += tensor.grad._data
            tensor.grad = tensor.wrap(total)


class BackwardPass:
    """`backpropagate` from the gradients in `grads` to the `targets`, by default all the leaves.

    This adds the housekeeping, which a first reading can skip: it leaves out the records that lead
    to no target, calls hooks and observers, and frees each record after its turn.
    """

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
                checks.check_not_freed(record)
        followers = {follower() for record in self.wanted for follower in record.followers}
        self._followers = [follower for follower in followers if follower is not None]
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

    def on_step(self, step: observers.BackwardStep) -> None:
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
            self.on_step(observers.BackwardStep(record, result_grads, input_grads))
        if not self.retain_graph:
            record.free()
        return input_grads

    def _complete(self, node: Node, grad: Tensor) -> Tensor:
        """All the contributions to `grad` are in: call the hooks, and keep it if it is wanted."""
        holder, position = node if isinstance(node, tuple) else (node, 0)
        if hooks := holder._hooks.get(position):
            grad = observers.call_hooks(hooks, grad)
            for tensor in [hook.retains() for hook in hooks if hook.retains]:
                if tensor is not None:
                    self.totals[tensor] = grad
        if node in self.targets:
            self.totals[node] = grad
        return grad

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        """The gradients' own ops are recorded and observed only with `create_graph`."""
        watching = observers.state
        previous = thread_choice.backend, grad_mode.is_enabled, watching.active
        self._observers, grad_mode.is_enabled = watching.active, self.create_graph
        watching.active = watching.active if self.create_graph else ()
        try:
            yield
        finally:
            thread_choice.backend, grad_mode.is_enabled, watching.active = previous

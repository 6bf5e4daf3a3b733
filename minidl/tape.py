"""The tape: each op leaves a record, and the backward pass replays the records, newest first.

There is no global list. A result holds its record, and a record holds its inputs' records, so
whatever nobody holds is freed at once.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from minidl.backend import Array, Backend
from minidl.backend.selection import thread_choice
from minidl.window import Shape

if TYPE_CHECKING:
    from minidl.tensor import Tensor

# Where a gradient goes: to the record that made a tensor, or to a tensor that no op made (a leaf).
Node: TypeAlias = "Record | Tensor"


class Op:
    """One differentiable step: `forward` on arrays, with its gradient in `backward`.

    >>> class Square(minidl.Op):
    ...     def forward(self, x):
    ...         return x * x
    ...     def backward(self, grad, x):
    ...         return 2 * x * grad
    >>> x = minidl.tensor(3.0, requires_grad=True)
    >>> x.apply(Square()).backward()
    >>> x.grad.item()
    6.0

    `saves` says what `backward` is handed after `grad`: the "inputs", the "result" or "nothing".
    Whatever else it needs, such as a shape, `forward` may leave on `self`.
    """

    saves: ClassVar[Literal["inputs", "result", "nothing"]] = "inputs"
    backend: Backend  # set just before `forward` runs

    @property
    def xp(self) -> Any:
        """The array module for `forward`: NumPy or CuPy."""
        return self.backend.xp

    def forward(self, *arrays: Any, **_: Any) -> Array:
        """Compute one array from the inputs' arrays, without changing them."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def backward(self, *tensors: Any, **_: Any) -> Any:
        """Given the result's gradient and the saved Tensors, return a gradient for each input.

        Each is a Tensor, None for no gradient, or a function that returns the Tensor and is called
        only if that gradient is needed. The tape sums away axes that were broadcast. Use Tensor
        operations, so that the gradient can itself be differentiated.
        """
        raise NotImplementedError(f"{type(self).__name__} must define backward to be trained")


class Record:
    """One use of an op: what the backward pass needs to know about it."""

    __slots__ = ("input_types", "name", "number", "op", "saved", "shape", "sources")

    def __init__(self, op: Op, inputs: Sequence[Tensor], result: Tensor) -> None:
        self.number = next(_clock)
        self.name = type(op).__name__
        self.op: Op | None = op  # None once a backward pass has spent this record
        self.shape = result.shape
        self.sources = [tensor.node for tensor in inputs]
        self.input_types = [(tensor.shape, tensor.dtype) for tensor in inputs]
        self.saved: Sequence[Tensor] = ()
        if result.requires_grad and op.saves != "nothing":
            # The result will hold this record, so holding the result itself would make a cycle.
            self.saved = inputs if op.saves == "inputs" else [result.detach()]

    def __repr__(self) -> str:
        return f"<{self.name} record of shape {self.shape}>"

    def input_grads(self, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        """Turn the result's gradient into the `wanted` gradients of the inputs."""
        assert self.op is not None
        saved = [
            tensor.overwritten(self.name) if written_since(tensor, self) else tensor
            for tensor in self.saved
        ]
        if self.op.saves == "result":
            saved = [grad.wrap(saved[0].data, self)]
        grads = self.op.backward(grad, *saved)
        grads = grads if isinstance(grads, (tuple, list)) else [grads]
        if len(grads) != len(wanted):
            raise RuntimeError(
                f"{self.name}.backward returned {len(grads)} gradients for {len(wanted)} inputs"
            )
        fitted: list[Tensor | None] = []
        for candidate, is_wanted, (shape, dtype) in zip(
            grads, wanted, self.input_types, strict=True
        ):
            if not is_wanted or candidate is None:
                fitted.append(None)
                continue
            value = candidate() if callable(candidate) else candidate
            if not hasattr(value, "node"):
                raise TypeError(
                    f"{self.name}.backward must return Tensors, got {type(value).__name__}. "
                    "Compute with the Tensors that it is handed, not with their .data"
                )
            fitted.append(self._undo_broadcast(value, shape).astype(dtype))
        return fitted

    def _undo_broadcast(self, grad: Tensor, shape: Shape) -> Tensor:
        """A value that was used in many places gets the sum of their gradients."""
        if grad.shape == shape:
            return grad
        aligned = (1,) * (grad.ndim - len(shape)) + shape
        axes = [axis for axis in range(grad.ndim) if aligned[axis] != grad.shape[axis]]
        if grad.ndim < len(shape) or any(aligned[axis] != 1 for axis in axes):
            raise RuntimeError(
                f"{self.name}.backward returned a gradient of shape {grad.shape} "
                f"for an input of shape {shape}"
                + (". Is a transpose missing?" if grad.shape == shape[::-1] else "")
            )
        return grad.sum(axes).reshape(shape)


class Step(NamedTuple):
    """One record's turn in a backward pass: the gradient that came in and those that went out."""

    record: Record
    grad: Tensor
    input_grads: Sequence[Tensor | None]


def replay(
    grads: dict[Node, Tensor],
    targets: set[Node] | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> Generator[Step, None, None]:
    """The backward pass, one record at a time.

    `grads` starts with the gradients of the results. It ends with those of the `targets`,
    which are by default all the leaves.
    """
    records, needed = _plan(grads, targets)
    for record in records:
        # Everything that used this result is newer and has had its turn: the sum is complete.
        grad = grads.get(record) if targets and record in targets else grads.pop(record, None)
        if grad is not None:
            with _BackwardMode(record, create_graph):
                outgoing = record.input_grads(grad, [node in needed for node in record.sources])
                for node, share in zip(record.sources, outgoing, strict=True):
                    if node is not None and share is not None:
                        grads[node] = grads[node] + share if node in grads else share
            step = Step(record, grad, outgoing)
            for observer in state.observers:
                observer.on_backward(step)
            yield step
        if not (retain_graph or create_graph):
            record.op, record.saved = None, ()


def _plan(
    roots: dict[Node, Tensor], targets: set[Node] | None
) -> tuple[list[Record], set[Node | None]]:
    """The records between the roots and the targets, newest first, and all nodes on the way."""
    reached, unvisited = set(roots), list(roots)
    while unvisited:
        node = unvisited.pop()
        for source in node.sources if isinstance(node, Record) else ():
            if source is not None and source not in reached:
                reached.add(source)
                unvisited.append(source)

    needed: set[Node | None] = set(reached if targets is None else targets)
    records = []
    for record in sorted((n for n in reached if isinstance(n, Record)), key=lambda r: r.number):
        if needed.isdisjoint(record.sources):
            continue
        if record.op is None:
            raise RuntimeError(
                f"backward: an earlier backward pass has freed the record of {record.name}. "
                "Run the forward pass again, or give the earlier pass retain_graph=True"
            )
        needed.add(record)
        records.append(record)
    return records[::-1], needed


# What each thread is doing


class Observer:
    """Sees the ops that this thread runs inside its `with` block, with or without gradients."""

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        """Called after each op."""

    def on_backward(self, step: Step) -> None:
        """Called after each record's turn in a backward pass."""

    def __enter__(self) -> Self:
        state.observers = (*state.observers, self)
        return self

    def __exit__(self, *_: object) -> None:
        state.observers = tuple(other for other in state.observers if other is not self)


class _State(threading.local):
    recording = True
    observers: tuple[Observer, ...] = ()


state = _State()


@contextlib.contextmanager
def _recording(enabled: bool) -> Iterator[None]:
    previous, state.recording = state.recording, enabled
    try:
        yield
    finally:
        state.recording = previous


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """Record nothing for backward in this thread, inside a `with` block or a decorated function."""
    return _recording(False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """Record again, inside `no_grad`."""
    return _recording(True)


class _BackwardMode:
    """Runs a gradient on its op's backend. Its ops go on the tape only for `create_graph`."""

    def __init__(self, record: Record, create_graph: bool) -> None:
        assert record.op is not None
        self.mode = record.op.backend, create_graph, state.observers if create_graph else ()

    def __enter__(self) -> None:
        self.previous = thread_choice.backend, state.recording, state.observers
        thread_choice.backend, state.recording, state.observers = self.mode

    def __exit__(self, *_: object) -> None:
        thread_choice.backend, state.recording, state.observers = self.previous


# In-place changes. Records and writes take their numbers from one clock, so a saved value is stale
# exactly if its memory was written at a later time than the record was made.

_clock = itertools.count()
_last_write: dict[int, int] = {}  # by the id of the array that owns the memory


def note_write(tensor: Tensor) -> None:
    """Tell pending backward passes that `tensor`, and every view of its memory, has changed."""
    owner = _owner(tensor.data)
    if id(owner) not in _last_write:
        weakref.finalize(owner, _last_write.pop, id(owner), None)
    _last_write[id(owner)] = next(_clock)


def written_since(tensor: Tensor, record: Record) -> bool:
    """Whether `tensor` was changed in place after `record` was made."""
    return _last_write.get(id(_owner(tensor.data)), -1) > record.number


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, type(array)) else array

"""Reverse-mode automatic differentiation: record the ops going forward, then backpropagate.

A result holds the record of the op that made it, and a record points to where its inputs came
from. Together the records are the computation graph, or tape. There is no global list, so whatever
nobody holds is freed at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from minidl.shapes import Shape
from minidl.tape import grad_mode, validation, versions

if TYPE_CHECKING:
    from minidl.tape.op import Op
    from minidl.tensor import Tensor

# Where a gradient goes: to a leaf, which no op made, or to a record's result at some position.
Node: TypeAlias = "Tensor | tuple[Record, int]"
Grads: TypeAlias = "Sequence[Tensor | None]"


def run(op: Op, inputs: Sequence[Tensor]) -> Any:
    """The forward pass of one op. If an input needs a gradient, the result gets a record."""
    output = validation.forward(op, inputs)
    results = output if isinstance(output, tuple) else (output,)
    if grad_mode.state.is_enabled and any(x.requires_grad for x in inputs):
        record = Record(op, inputs, results)
        record.save(inputs, results)
        for position, y in enumerate(results[: len(record.result_types)]):
            if y.dtype.kind == "f":
                y._record_as(record, position)
    return output


class Record:
    """One call of an op: a vertex of the graph, with what its gradient will need."""

    saved: Sequence[Tensor] = ()

    def __init__(self, op: Op, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.time = next(versions.clock)
        self.name = type(op).__name__
        self.op: Op | None = op  # None once a backward pass has freed this record
        self.sources = [x.node for x in inputs]
        self.input_types = [(x.shape, x.dtype) for x in inputs]
        self.result_types = [(y.shape, y.dtype) for y in results[: -op.num_aux or None]]

    def save(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Keep what the op asks for. Results are detached, since they hold this record."""
        assert self.op is not None
        if self.op.saves == "inputs":
            self.saved = inputs
        elif self.op.saves == "result":
            self.saved = [y.detach() for y in results[: len(self.result_types)]]
        if self.op.num_aux:
            self.saved = [*self.saved, *results[-self.op.num_aux :]]

    def vjp(self, result_grads: Grads, wanted: Sequence[bool] | None = None) -> Grads:
        """The vector-Jacobian product: the inputs' gradients, given those of the results."""
        assert self.op is not None
        grad = validation.incoming(self, result_grads)
        returned = self.op.backward(grad, *versions.saved_values(self))
        input_grads = validation.outgoing(self, returned, wanted)
        return [
            None if grad is None else unbroadcast(grad, shape).astype(dtype)
            for grad, (shape, dtype) in zip(input_grads, self.input_types, strict=True)
        ]


def unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    """An element that broadcasting used in many places gets the sum of their gradients."""
    if grad.shape == shape:
        return grad
    aligned = (1,) * (grad.ndim - len(shape)) + shape
    repeated = [axis for axis in range(grad.ndim) if aligned[axis] != grad.shape[axis]]
    return grad.sum(repeated).reshape(shape)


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

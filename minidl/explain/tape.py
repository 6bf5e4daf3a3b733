"""A tape that can be read, drawn and stepped."""

import base64
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Self, overload

from minidl.explain import diagrams, drawing
from minidl.explain.entries import Entry
from minidl.explain.memory import Memory, saved_arrays
from minidl.explain.readings import Readings
from minidl.explain.stepping import BackwardStep, step_backward
from minidl.explain.tables import Report, Table, in_bytes
from minidl.graph import Tracer
from minidl.graph.source import users_line
from minidl.nn.module import Module
from minidl.tape import Node, Record, observers
from minidl.tape.validation import seed
from minidl.tensor import Operand, Tensor


class Tape(Tracer, Report):
    """The ops that this thread runs inside the `with` block, with or without gradients.

    The arguments name tensors, as in `name`. `saved_bytes` is what all the records saved for
    backward, with shared memory counted once.

    >>> x = minidl.tensor([1.0, 2.0], requires_grad=True)
    >>> with minidl.Tape(x=x) as tape:
    ...     loss = (x * x).sum()
    >>> list(tape)
    [t0 = Multiply(x, x), t1 = Sum(t0)]
    >>> [step.name for step in tape.steps(loss)]
    ['Sum', 'Multiply']
    >>> x.grad
    tensor([2., 4.])
    """

    def __init__(self, names: Module | Mapping[str, Tensor] | None = None, /, **more: Tensor):
        super().__init__()
        self.saved_bytes = 0
        self._entries: dict[Record, Entry] = {}
        self._memory = Memory()
        self._readings = Readings(self._known)
        self._unnamed_inputs = itertools.count()
        self.name(names, **more)

    def name(self, names: Module | Mapping[str, Tensor] | None = None, /, **more: Tensor) -> None:
        """Name a model's parameters and buffers, a dict's tensors, or tensors given by keyword.

        It may be called before, inside or after the `with` block.
        """
        if isinstance(names, Module):
            names = dict([*names.named_parameters(), *names.named_buffers()])
        if not isinstance(names, Mapping | None):
            raise TypeError(
                f"Tape: names come from a Module, a dict or keywords, as in Tape(x=x), "
                f"got {type(names).__name__}"
            )
        for label, tensor in {**(names or {}), **more}.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"Tape: {label!r} must be a Tensor, got {type(tensor).__name__}")
            self.value_of(tensor).name = str(label)

    # Recording

    def __enter__(self) -> Self:
        if self in observers.state.active:
            raise RuntimeError("this Tape is already open. To nest, make another Tape")
        return super().__enter__()

    def on_call(self, record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for tensor in inputs:
            self._name_of(tensor)
            self.value_of(tensor).requires_grad |= tensor.requires_grad  # it may be on by now
        super().on_call(record, inputs, results)
        made = [self.value_of(y) for y in results[: len(record.result_types)]]
        for position, value in enumerate(made):
            value.name = f"t{len(self)}" + (f".{position}" if len(made) > 1 else "")
        if len(self) < drawing.MOST_RECORDS:
            self._readings.note(record, made, [*inputs, *results])
        arrays = saved_arrays(record, results[0])
        self.saved_bytes += self._memory.add(arrays)
        self._entries[record] = Entry(record, made, Memory().add(arrays), users_line())

    def _name_of(self, node: Node) -> str:
        if isinstance(node, tuple):
            record, position = node
            entry = self._entries.get(record)
            return record.name if entry is None else entry.results[position].name
        value = self.value_of(node)
        if not value.name and node.ndim == 0 and not node.requires_grad:
            value.name = f"{node.item():g}"  # a plain number, as in `2 * x`
        elif not value.name:
            value.name = f"in{next(self._unnamed_inputs)}"
        return value.name

    # Reading

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._entries.values()))

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        return list(self)[index]

    def _table(self) -> Table:
        rows = []
        for entry in self:
            inputs = " ".join(map(str, entry.input_shapes))
            saved = in_bytes(entry.saved_bytes) if entry.result.requires_grad else "no grad"
            rows.append([str(entry), inputs, str(entry.shape), saved, str(entry.source)])
        records = "1 record" if len(self) == 1 else f"{len(self)} records"
        total = f"{records}, {in_bytes(self.saved_bytes)} saved (shared memory counted once)"
        return Table(["record", "inputs", "result", "saved", "source"], rows, ["saved"], [total])

    def _repr_html_(self) -> str:
        # As an image, the drawing also shows in a notebook that is not trusted.
        source = "data:image/svg+xml;base64," + base64.b64encode(self.to_svg().encode()).decode()
        picture = f'<img src="{source}" alt="The records, with their values and gradients">'
        return picture + super()._repr_html_()

    def to_svg(self) -> str:
        """A picture of the first 60 records, with their values and the latest gradients."""
        return drawing.to_svg(list(self), self._readings)

    def to_dot(self) -> str:
        """The graph for Graphviz. Gradients flow back along the solid arrows."""
        return diagrams.to_dot(list(self))

    def to_mermaid(self) -> str:
        """The same graph as a Mermaid flowchart."""
        return diagrams.to_mermaid(list(self))

    # Stepping

    def steps(
        self, loss: Tensor, gradient: Operand | None = None, retain_graph: bool = False
    ) -> Iterator[BackwardStep]:
        """`loss.backward(gradient, retain_graph)`, one record at a time.

        The leaves get their `.grad` when the iterator ends. Stopping earlier changes nothing.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"Tape.steps: the loss must be a Tensor, got {type(loss).__name__}")
        grads = seed(loss, gradient)
        if loss.record not in self._entries:
            raise ValueError("Tape.steps: the loss was not computed inside this Tape's with block")
        return step_backward(grads, self._entries, self._name_of, retain_graph)

"""A tape that can be read, drawn and stepped."""

import base64
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, overload

from minidl.compiler.tracer import SourceLine, Tracer, Value, users_line
from minidl.core import observers
from minidl.core.checks import seed
from minidl.core.engine import BackwardPass, Node, Record, accumulate
from minidl.core.shapes import Shape
from minidl.core.tensor import Operand, Tensor
from minidl.explain import drawing
from minidl.explain.drawing import Readings, as_text
from minidl.explain.recorder import Memory, saved_arrays
from minidl.explain.tables import Report, Table, in_bytes, printable
from minidl.nn.module import Module


@dataclass(eq=False, repr=False)
class Entry:
    """One record on a Tape: `results = name(*inputs)`, run by the line `source`."""

    record: Record
    results: list[Value]
    saved_bytes: int
    source: SourceLine

    @property
    def name(self) -> str:
        """The op's class name."""
        return self.record.name

    @property
    def result(self) -> Value:
        """The first result."""
        return self.results[0]

    @property
    def inputs(self) -> Sequence[Value]:
        """What the op was given."""
        return self.result.inputs

    @property
    def shape(self) -> Shape:
        """The first result's shape."""
        return self.result.shape

    @property
    def input_shapes(self) -> list[Shape]:
        """The inputs' shapes."""
        return [value.shape for value in self.inputs]

    def __repr__(self) -> str:
        results, inputs = ([x.name for x in side] for side in (self.results, self.inputs))
        return f"{', '.join(results)} = {self.name}({', '.join(inputs)})"


_MOST_ELEMENTS_SHOWN = 12


class Contribution(NamedTuple):
    """A gradient that goes out `to` an input, and the `total` of the `terms` that it has so far."""

    to: str
    grad: Tensor
    total: Tensor
    terms: int


@dataclass(eq=False, repr=False)
class BackwardStep:
    """One record's turn: the `grad` that came in, and its gradient contributions, in `shares`.

    `entry` is None for a record that was made outside the Tape.
    """

    name: str
    entry: Entry | None
    grad: Tensor
    shares: list[Contribution]

    def __repr__(self) -> str:
        if self.entry is None:
            title, result = f"{self.name}, from outside this tape", self.name
        else:
            title, result = f"{self.entry}    {self.entry.source}", self.entry.result.name
        width = max(map(len, [result, *(sent.to for sent in self.shares)]))
        lines = [title, f"  in   {result:{width}}  {_shown(self.grad)}"]
        for sent in self.shares:
            lines.append(f"  out  {sent.to:{width}}  {_shown(sent.grad)}")
            if sent.terms > 1:
                lines.append(f"  sum  {sent.to:{width}}  {_shown(sent.total)}")
                lines[-1] += f"  ({sent.terms} gradients added up)"
        return "\n".join(map(printable, lines))


class _Stepper(BackwardPass):
    step: observers.BackwardStep | None = None

    def on_step(self, step: observers.BackwardStep) -> None:
        super().on_step(step)
        self.step = step


def step_backward(
    grads: dict[Node, Tensor],
    entries: Mapping[Record, Entry],
    name_of: Callable[[Node], str],
    retain_graph: bool,
) -> Iterator[BackwardStep]:
    """Backpropagate. Nothing is freed or stored before the end, so stopping is harmless."""
    stepper = _Stepper(grads, retain_graph=True)
    terms: Counter[Node] = Counter()
    for record in reversed(stepper.wanted):
        if record.op is None:
            raise RuntimeError("Tape.steps: another backward pass has freed these records")
        totals = {node: grads[node] for node in record.sources if node in grads}
        stepper.go_through([record])
        if stepper.step is None or stepper.step.record is not record:  # no gradient came in
            continue
        sent = []
        for node, grad in zip(record.sources, stepper.step.input_grads, strict=True):
            if node is not None and grad is not None:
                # Added as arrays, or a Tape that is still open would record the addition.
                total = totals[node].data + grad.data if node in totals else grad.data
                totals[node] = Tensor.wrap(grad.backend.xp.asarray(total))
                terms[node] += 1
                sent.append(Contribution(name_of(node), grad, totals[node], terms[node]))
        yield BackwardStep(record.name, entries.get(record), stepper.step.grad, sent)

    accumulate(stepper.finish())
    for record in [] if retain_graph else stepper.wanted:
        record.free()


def _shown(grad: Tensor) -> str:
    shape = f"shape {grad.shape}, " if grad.size > _MOST_ELEMENTS_SHOWN else ""
    return shape + as_text(grad, _MOST_ELEMENTS_SHOWN)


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
        return drawing.to_dot(list(self))

    def to_mermaid(self) -> str:
        """The same graph as a Mermaid flowchart."""
        return drawing.to_mermaid(list(self))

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

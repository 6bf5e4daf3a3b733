"""`Tape`: the ops that ran, to be read as a table, drawn, and stepped through backward."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, overload

import numpy as np

from minidl._support.containers import WeakIdDict, leaves
from minidl.compiler.tracer import SourceLine, Tracer, Value, users_line
from minidl.core import Array, Operand, Tensor, is_device_array, observers, owner_of, seed
from minidl.core.engine import BackwardPass, Node, Record, accumulate
from minidl.explain import drawing
from minidl.explain.tables import Report, Table, in_bytes, one_line
from minidl.nn.module import Module

_MOST_ELEMENTS_DRAWN, _MOST_ELEMENTS_PRINTED = 6, 12


@dataclass(eq=False, repr=False)
class RecordedOp:
    """One record on a Tape: `results = name(*inputs)`, run by the line `source`.

    `name` is that of the op's class. `result` is the first result, and `shape` its shape.
    """

    record: Record
    results: list[Value]
    saved_bytes: int
    source: SourceLine

    def __post_init__(self) -> None:
        self.name, self.result = self.record.name, self.results[0]
        self.inputs, self.shape = self.result.inputs, self.result.shape
        self.input_shapes = [value.shape for value in self.inputs]

    def __repr__(self) -> str:
        results, inputs = ([x.name for x in side] for side in (self.results, self.inputs))
        return f"{', '.join(results)} = {self.name}({', '.join(inputs)})"


class Contribution(NamedTuple):
    """A gradient that goes out `to` an input, and the `total` of the `terms` that it has so far."""

    to: str
    grad: Tensor
    total: Tensor
    terms: int


@dataclass(eq=False, repr=False)
class TapeStep:
    """One record's turn: the `grad` that came in, and its gradient contributions, in `shares`.

    `entry` is None for a record that was made outside the Tape.
    """

    name: str
    entry: RecordedOp | None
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
        return "\n".join(map(one_line, lines))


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
        self._entries: dict[Record, RecordedOp] = {}
        self._memory = Memory()
        self._numbers = drawing.Numbers({}, {}, {})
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
            self.follow(record)
            for value, tensor in zip([*made[0].inputs, *made], [*inputs, *results], strict=False):
                if value not in self._numbers.values:
                    self._numbers.values[value] = _as_text(tensor)
        arrays = saved_arrays(made[0])
        self.saved_bytes += self._memory.add(arrays)
        self._entries[record] = RecordedOp(record, made, Memory().add(arrays), users_line())

    def on_start(self) -> None:
        self._numbers = drawing.Numbers(self._numbers.values, {}, {})

    def on_backward(self, step: observers.BackwardStep) -> None:
        entry = self._entries.get(step.record)
        if entry is not None and entry.result in self._numbers.values:
            self.on_finish({(step.record, i): x for i, x in enumerate(step.result_grads)})
            shares = zip(entry.inputs, step.record.sources, step.input_grads, strict=True)
            self._numbers.sent[entry] = [
                (value, _as_text(grad))
                for value, node, grad in shares
                if node is not None and grad is not None
            ]

    def on_finish(self, totals: Mapping[Node, Tensor | None]) -> None:
        for node, grad in totals.items():
            if isinstance(node, tuple):
                entry = self._entries.get(node[0])
                value = None if entry is None else entry.results[node[1]]
            else:
                value = self._known.get(node)
            if grad is not None and value in self._numbers.values:
                self._numbers.gradients[value] = _as_text(grad)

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

    def __iter__(self) -> Iterator[RecordedOp]:
        return iter(list(self._entries.values()))

    @overload
    def __getitem__(self, index: int) -> RecordedOp: ...
    @overload
    def __getitem__(self, index: slice) -> list[RecordedOp]: ...
    def __getitem__(self, index: int | slice) -> RecordedOp | list[RecordedOp]:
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
        return drawing.Svg(self.to_svg())._repr_html_() + super()._repr_html_()

    def to_svg(self) -> str:
        """A picture of the first 60 records, with their values and the latest gradients."""
        return drawing.to_svg(list(self), self._numbers)

    def to_dot(self) -> str:
        """The graph for Graphviz. Gradients flow back along the solid arrows."""
        return drawing.to_dot(list(self))

    def to_mermaid(self) -> str:
        """The same graph as a Mermaid flowchart."""
        return drawing.to_mermaid(list(self))

    # Stepping

    def steps(
        self, loss: Tensor, gradient: Operand | None = None, retain_graph: bool = False
    ) -> Iterator[TapeStep]:
        """`loss.backward(gradient, retain_graph)`, one record at a time.

        The leaves get their `.grad` when the iterator ends. Stopping earlier changes nothing.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"Tape.steps: the loss must be a Tensor, got {type(loss).__name__}")
        grads = seed(loss, gradient)
        if loss.record not in self._entries:
            raise ValueError("Tape.steps: the loss was not computed inside this Tape's with block")
        return self._steps(grads, retain_graph)

    def _steps(self, grads: dict[Node, Tensor], retain_graph: bool) -> Iterator[TapeStep]:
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
                    sent.append(Contribution(self._name_of(node), grad, totals[node], terms[node]))
            yield TapeStep(record.name, self._entries.get(record), stepper.step.grad, sent)

        accumulate(stepper.finish())
        for record in [] if retain_graph else stepper.wanted:
            record.free()


class _Stepper(BackwardPass):
    step: observers.BackwardStep | None = None

    def on_step(self, step: observers.BackwardStep) -> None:
        super().on_step(step)
        self.step = step


def _as_text(tensor: Tensor, most_elements: int = _MOST_ELEMENTS_DRAWN) -> str:
    """A small tensor's elements, or a large one's range."""
    array = tensor._data  # not `.data`, which other observers would take for the user's reading
    if array.size > most_elements:
        return f"from {float(array.min()):.4g} to {float(array.max()):.4g}"
    elements = np.array(array.tolist())
    text = np.array2string(elements, separator=", ", formatter={"float_kind": "{:.4g}".format})
    return " ".join(text.split())


def _shown(grad: Tensor) -> str:
    shape = f"shape {grad.shape}, " if grad.size > _MOST_ELEMENTS_PRINTED else ""
    return shape + _as_text(grad, _MOST_ELEMENTS_PRINTED)


# What the records keep for backward


def saved_arrays(result: Value) -> list[Array]:
    """The arrays of its record's saved Tensors, and those that `forward` left on its op."""
    if result.record is None or not result.requires_grad:  # then nothing outlives the op
        return []
    held = leaves([result.record.saved, vars(result.op)])
    kept = [x.data if isinstance(x, Tensor) else x for _, x in held]
    return [x for x in kept if isinstance(x, np.ndarray) or is_device_array(x)]


class Memory:
    """Counts bytes. An array that is saved again, even reshaped or transposed, adds none."""

    def __init__(self) -> None:
        self._regions: WeakIdDict[set[tuple[int, int]]] = WeakIdDict()  # by the array that owns it

    def add(self, arrays: Iterable[Array]) -> int:
        """The bytes of `arrays` that have not been counted before."""
        added = 0
        for array in arrays:
            owner = owner_of(array)
            start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
            size = min(array.nbytes, owner.nbytes)  # a broadcast view looks larger than it is
            regions = self._regions.get(owner) or set()
            if (start, size) not in regions:
                self._regions[owner] = regions | {(start, size)}
                added += size
        return added

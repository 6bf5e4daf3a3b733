"""A tape that can be read, drawn and stepped."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self, overload

from minidl.explain import diagrams
from minidl.explain.entries import Entry, Value
from minidl.explain.memory import Memory, saved_arrays
from minidl.explain.notes import Notes
from minidl.explain.source import users_line
from minidl.explain.stepping import BackwardStep, step_backward
from minidl.explain.tables import Report, Table, in_bytes
from minidl.nn.module import Module
from minidl.tape import Node, Observer, Record, state
from minidl.tensor import Operand, Tensor


class Tape(Observer, Report):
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
        self.saved_bytes = 0
        self._entries: dict[Record, Entry] = {}
        self._values: Notes[Value] = Notes()
        self._memory = Memory()
        self._unnamed_inputs = 0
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
            value = self._find(tensor) or self._remember(tensor, label)
            value.label = str(label)

    # Recording

    def __enter__(self) -> Self:
        if self in state.observers:
            raise RuntimeError("this Tape is already open. To nest, make another Tape")
        return super().__enter__()

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        values = [self._find(x) or self._remember(x, self._input_label(x)) for x in inputs]
        for value, tensor in zip(values, inputs, strict=True):
            value.requires_grad |= tensor.requires_grad  # it may have been switched on since
        made = self._remember(result, f"t{len(self)}")
        arrays = saved_arrays(record, result)
        self.saved_bytes += self._memory.add(arrays)
        self._entries[record] = Entry(record, values, made, Memory().add(arrays), users_line())

    def _find(self, tensor: Tensor) -> Value | None:
        if tensor.record is not None and tensor.record in self._entries:
            return self._entries[tensor.record].result
        return self._values.get(tensor)

    def _remember(self, tensor: Tensor, label: str) -> Value:
        self._values[tensor] = value = Value(label, tensor.shape, tensor.requires_grad)
        return value

    def _input_label(self, tensor: Tensor) -> str:
        if tensor.ndim == 0 and not tensor.requires_grad:  # a plain number, as in `2 * x`
            return f"{tensor.item():g}"
        self._unnamed_inputs += 1
        return f"in{self._unnamed_inputs - 1}"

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
        grads = loss.seed_backward(gradient)
        if loss.record not in self._entries:
            raise ValueError("Tape.steps: the loss was not computed inside this Tape's with block")
        return step_backward(grads, self._entries, self._label_of, retain_graph)

    def _label_of(self, node: Node) -> str:
        if isinstance(node, Record):
            return self._entries[node].result.label if node in self._entries else node.name
        value = self._find(node) or self._remember(node, self._input_label(node))
        return value.label

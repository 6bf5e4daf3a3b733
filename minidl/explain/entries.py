"""What a Tape shows of each op. It outlasts the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from minidl.graph import Value
from minidl.graph.source import Source
from minidl.shapes import Shape
from minidl.tape import Record


@dataclass(eq=False, repr=False)
class Entry:
    """One record on a Tape: `results = name(*inputs)`, run by the line `source`."""

    record: Record
    results: list[Value]
    saved_bytes: int
    source: Source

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

"""What a Tape remembers of each op and each tensor. It outlasts the backward pass."""

from dataclasses import dataclass

from minidl.explain.source import Source
from minidl.tape import Record
from minidl.window import Shape


@dataclass(eq=False)
class Value:
    """A tensor that an op took or made, without its elements."""

    label: str
    shape: Shape
    requires_grad: bool


@dataclass(eq=False, repr=False)
class Entry:
    """One record on a Tape: `result = name(*inputs)`, run by the line `source`."""

    record: Record
    inputs: list[Value]
    result: Value
    saved_bytes: int
    source: Source

    @property
    def name(self) -> str:
        """The op's class name."""
        return self.record.name

    @property
    def shape(self) -> Shape:
        """The result's shape."""
        return self.result.shape

    @property
    def input_shapes(self) -> list[Shape]:
        """The inputs' shapes."""
        return [value.shape for value in self.inputs]

    def __repr__(self) -> str:
        arguments = ", ".join(value.label for value in self.inputs)
        return f"{self.result.label} = {self.name}({arguments})"

"""The values and the gradients that a Tape draws. They are kept as text, so they hold no memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from minidl.graph import Value
from minidl.graph.notes import Notes
from minidl.tape import Node, Observer, Record, Step
from minidl.tensor import Tensor

MOST_ELEMENTS = 6


class Readings(Observer):
    """The `values` of the forward pass, and the `gradients` of the latest backward pass."""

    def __init__(self, known: Notes[Value]) -> None:
        self._known = known  # the tracer's value for each tensor
        self.values: dict[Value, str] = {}
        self.gradients: dict[Value, str] = {}
        self.sent: dict[Record, list[str | None]] = {}  # each input's gradient contribution
        self._results: dict[Record, Sequence[Value]] = {}

    def note(self, record: Record, made: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        """Read one call, whose `tensors` are its inputs and then its results."""
        for value, tensor in zip([*made[0].inputs, *made], tensors, strict=False):
            if value not in self.values:
                self.values[value] = as_text(tensor)
        self._results[record] = made
        self.follow(record)

    def on_start(self) -> None:
        self.gradients, self.sent = {}, {}

    def on_backward(self, step: Step) -> None:
        if step.record not in self._results:
            return
        for value, grad in zip(self._results[step.record], step.result_grads, strict=True):
            if grad is not None:
                self.gradients[value] = as_text(grad)
        self.sent[step.record] = [
            None if source is None or grad is None else as_text(grad)
            for source, grad in zip(step.record.sources, step.input_grads, strict=True)
        ]

    def on_finish(self, totals: Mapping[Node, Tensor]) -> None:
        for node, grad in totals.items():
            if isinstance(node, tuple):
                value = self._results[node[0]][node[1]] if node[0] in self._results else None
            else:
                value = self._known.get(node)
            if value in self.values:
                self.gradients[value] = as_text(grad)


def as_text(tensor: Tensor, most_elements: int = MOST_ELEMENTS) -> str:
    """A small tensor's elements, or a large one's range."""
    array = tensor._data  # not `.data`, which other observers would take for the user's reading
    if array.size > most_elements:
        return f"from {float(array.min()):.4g} to {float(array.max()):.4g}"
    elements = np.array(array.tolist())
    text = np.array2string(elements, separator=", ", formatter={"float_kind": "{:.4g}".format})
    return " ".join(text.split())

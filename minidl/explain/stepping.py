"""The backward pass, one printable step at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidl.explain.entries import Entry
from minidl.explain.tables import printable
from minidl.tape import Node, Record, replay
from minidl.tensor import Tensor, accumulate

_MOST_ELEMENTS_SHOWN = 12


class Share(NamedTuple):
    """A gradient that goes out `to` an input, and the `total` of the `terms` that it has so far."""

    to: str
    grad: Tensor
    total: Tensor
    terms: int


@dataclass(eq=False, repr=False)
class BackwardStep:
    """One record's turn: the `grad` that came in, and a Share for each input that needs one.

    `entry` is None for a record that was made outside the Tape.
    """

    name: str
    entry: Entry | None
    grad: Tensor
    shares: list[Share]

    def __repr__(self) -> str:
        if self.entry is None:
            title, result = f"{self.name}, from outside this tape", self.name
        else:
            title, result = f"{self.entry}    {self.entry.source}", self.entry.result.label
        width = max(map(len, [result, *(share.to for share in self.shares)]))
        lines = [title, f"  in   {result:{width}}  {_shown(self.grad)}"]
        for share in self.shares:
            lines.append(f"  out  {share.to:{width}}  {_shown(share.grad)}")
            if share.terms > 1:
                lines.append(f"  sum  {share.to:{width}}  {_shown(share.total)}")
                lines[-1] += f"  ({share.terms} gradients added up)"
        return "\n".join(map(printable, lines))


def step_backward(
    grads: dict[Node, Tensor],
    entries: Mapping[Record, Entry],
    label_of: Callable[[Node], str],
    retain_graph: bool,
) -> Iterator[BackwardStep]:
    """Replay from `grads`. Nothing is freed or stored before the end, so stopping is harmless."""
    totals: dict[Node, Tensor] = {}
    terms: Counter[Node] = Counter()
    replayed = []
    for record, grad, input_grads in replay(grads, retain_graph=True):
        shares = []
        for node, share in zip(record.sources, input_grads, strict=True):
            if node is not None and share is not None:
                # Added as arrays, or a Tape that is still open would record the addition.
                total = totals[node].data + share.data if node in totals else share.data
                totals[node] = Tensor.wrap(share.backend.xp.asarray(total))
                terms[node] += 1
                shares.append(Share(label_of(node), share, totals[node], terms[node]))
        totals.pop(record, None)
        replayed.append(record)
        yield BackwardStep(record.name, entries.get(record), grad, shares)
        if record.op is None:
            raise RuntimeError("Tape.steps: another backward pass has freed these records")

    accumulate(grads)
    if not retain_graph:
        for record in replayed:
            record.op, record.saved = None, ()


def _shown(grad: Tensor) -> str:
    """A small gradient's elements, or a large one's shape and range."""
    values = grad.numpy()
    if values.size > _MOST_ELEMENTS_SHOWN:
        return f"shape {values.shape}, from {values.min():.4g} to {values.max():.4g}"
    text = np.array2string(values, separator=", ", formatter={"float_kind": "{:.4g}".format})
    return " ".join(text.split())

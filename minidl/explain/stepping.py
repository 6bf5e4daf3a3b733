"""The backward pass, one printable step at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from minidl.explain.entries import Entry
from minidl.explain.readings import as_text
from minidl.explain.tables import printable
from minidl.tape import BackwardPass, Node, Record, Step
from minidl.tape.backward_pass import accumulate, free
from minidl.tensor import Tensor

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
    step: Step | None = None

    def on_step(self, step: Step) -> None:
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
        free(record)


def _shown(grad: Tensor) -> str:
    shape = f"shape {grad.shape}, " if grad.size > _MOST_ELEMENTS_SHOWN else ""
    return shape + as_text(grad, _MOST_ELEMENTS_SHOWN)

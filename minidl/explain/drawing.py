"""A Tape as an SVG picture: a row for each record, with its value and its gradients.

The leaves stand on the left, beside the record that first uses them. Arrows run in the gaps between
the columns, so none crosses a box.
"""

from __future__ import annotations

import html
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from minidl._support.containers import WeakIdDict
from minidl.compiler.tracer import Value
from minidl.core.engine import Node, Record
from minidl.core.observers import BackwardStep, Observer
from minidl.core.tensor import Tensor
from minidl.explain.tables import in_bytes, printable

if TYPE_CHECKING:
    from minidl.explain.tape import Entry

MOST_ELEMENTS = 6


class Readings(Observer):
    """The `values` of the forward pass, and the `gradients` of the latest backward pass."""

    def __init__(self, known: WeakIdDict[Value]) -> None:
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

    def on_backward(self, step: BackwardStep) -> None:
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


MOST_RECORDS = 60

LETTER, LINE, MARGIN = 7.9, 18, 8  # in pixels, for 13-pixel monospace type
ROW_GAP, COLUMN_GAP, TOP = 24, 64, 34
COLOURS = {  # of the edge and of the fill
    "leaf": ("#17722f", "#d0f2d8"),
    "constant": ("#656d76", "#f0f2f5"),
    "forward": ("#0b5cc4", "#d3e7ff"),
    "backward": ("#b54700", "#ffe0c2"),
}


@dataclass
class _Box:
    lines: list[str]
    kind: str
    left: float = 0
    top: float = 0
    width: float = 0

    @property
    def height(self) -> float:
        return LINE * len(self.lines) + 2 * MARGIN

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def middle(self) -> float:
        return self.top + self.height / 2


def to_svg(entries: Sequence[Entry], readings: Readings) -> str:
    """The first `MOST_RECORDS` of the `entries`, from top to bottom."""
    shown = entries[:MOST_RECORDS]
    leaves: dict[Value, _Box] = {}
    ops: dict[Value, _Box] = {}  # by each of the op's results
    gradients, bottom = [], float(TOP)
    for entry in shown:
        new = [x for x in dict.fromkeys(entry.inputs) if x not in ops and x not in leaves]
        leaf_top = bottom
        for value in new:
            if value.name != readings.values[value]:  # a plain number is in the record already
                leaves[value] = _leaf(value, readings, leaf_top)
                leaf_top += leaves[value].height + MARGIN
        forward, backward = _forward(entry, readings, bottom), _backward(entry, readings, bottom)
        ops |= dict.fromkeys(entry.results, forward)
        gradients += [backward] if backward.lines else []
        bottom = max(bottom + max(forward.height, backward.height) + ROW_GAP, leaf_top)

    records = [ops[entry.result] for entry in shown]
    columns = {"Inputs": list(leaves.values()), "Forward ↓": records, "Backward ↑": gradients}
    parts, left = [], 2.0 * MARGIN
    for title, boxes in columns.items():
        if boxes:
            letters = max(len(printable(line)) for box in boxes for line in [title, *box.lines])
            for box in boxes:
                box.left, box.width = left, letters * LETTER + 2 * MARGIN
            parts += [_text(left, TOP - 12, title, bold=True), *map(_rectangle, boxes)]
            left = boxes[0].right + COLUMN_GAP
    parts += _arrows(shown, leaves, ops)
    if len(entries) > MOST_RECORDS:
        parts.append(_text(2 * MARGIN, bottom, f"{len(entries) - MOST_RECORDS} more records"))
        bottom += LINE
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left:.0f}" height="{bottom:.0f}" '
        f'viewBox="0 0 {left:.0f} {bottom:.0f}" font-family="monospace" font-size="13">\n'
        '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" '
        'orient="auto"><path d="M0 0L8 4L0 8z" fill="#444"/></marker>\n'
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _leaf(value: Value, readings: Readings, top: float) -> _Box:
    lines = [value.name, f"value {readings.values[value]}"]
    if value in readings.gradients:
        lines.append(f"grad  {readings.gradients[value]}")
    return _Box(lines, "leaf" if value.requires_grad else "constant", top=top)


def _forward(entry: Entry, readings: Readings, top: float) -> _Box:
    lines = [str(entry), *(f"value {readings.values[value]}" for value in entry.results)]
    return _Box(lines, "forward" if entry.result.requires_grad else "constant", top=top)


def _backward(entry: Entry, readings: Readings, top: float) -> _Box:
    reached = [value for value in entry.results if value in readings.gradients]
    lines = [f"{value.name} gets {readings.gradients[value]}" for value in reached]
    sent = zip(entry.inputs, readings.sent.get(entry.record, []), strict=False)
    lines += [f"sends {value.name}: {grad}" for value, grad in sent if grad is not None]
    return _Box(lines, "backward", top=top)


def _arrows(
    entries: Sequence[Entry], leaves: dict[Value, _Box], ops: dict[Value, _Box]
) -> list[str]:
    """From each input to its record. A dashed arrow carries no gradient."""
    arrows, above = [], None
    for entry in entries:
        end = ops[entry.result]
        for value in dict.fromkeys(entry.inputs):
            if value in leaves:
                start, bend = leaves[value], end.left - COLUMN_GAP / 2
                path = _curve(start.right, start.middle, bend, end.left, end.middle)
            elif value not in ops:
                continue
            elif (start := ops[value]) is above:
                path = f"M{end.left + end.width / 2:.0f} {start.top + start.height}V{end.top}"
            else:
                path = _curve(
                    start.right, start.middle, end.right + COLUMN_GAP, end.right, end.middle
                )
            has_gradient = value.requires_grad and entry.result.requires_grad
            dashes = "" if has_gradient else ' stroke-dasharray="4 3"'
            arrows.append(
                f'<path d="{path}" fill="none" stroke="#444" stroke-width="1.5" '
                f'marker-end="url(#tip)"{dashes}/>'
            )
        above = end
    return arrows


def _curve(x0: float, y0: float, bend: float, x1: float, y1: float) -> str:
    return f"M{x0:.0f} {y0:.0f}C{bend:.0f} {y0:.0f} {bend:.0f} {y1:.0f} {x1:.0f} {y1:.0f}"


def _rectangle(box: _Box) -> str:
    edge, fill = COLOURS[box.kind]
    lines = [
        _text(box.left + MARGIN, box.top + MARGIN + LINE * index + 13, line, bold=index == 0)
        for index, line in enumerate(box.lines)
    ]
    return (
        f'<rect x="{box.left:.0f}" y="{box.top:.0f}" width="{box.width:.0f}" '
        f'height="{box.height:.0f}" rx="4" stroke="{edge}" fill="{fill}"/>' + "".join(lines)
    )


def _text(x: float, y: float, words: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" xml:space="preserve"{weight}>'
        f"{html.escape(printable(words))}</text>"
    )


# Fills: an op and a leaf that a gradient reaches, and whatever it does not reach.
_FILLS = {"op": "#dbeafe", "leaf": "#fde68a", "constant": "#f3f4f6"}


class _Shape(NamedTuple):
    key: str
    lines: list[str]
    is_op: bool
    kind: str


class _Arrow(NamedTuple):
    start: str
    end: str
    has_gradient: bool


def to_dot(entries: Sequence[Entry]) -> str:
    """The graph for Graphviz."""
    boxes, arrows = _graph(entries)
    lines = ['node [fontname="Helvetica", fontsize=11, style=filled, color="#6b7280"]']
    for box in boxes:
        label = r"\n".join(map(_dot_text, box.lines))
        shape = "box" if box.is_op else "ellipse"
        lines.append(f'{box.key} [label="{label}", shape={shape}, fillcolor="{_FILLS[box.kind]}"]')
    for start, end, has_gradient in arrows:
        lines.append(f"{start} -> {end}" + ("" if has_gradient else " [style=dashed]"))
    return "\n  ".join(["digraph tape {", *lines]) + "\n}\n"


def to_mermaid(entries: Sequence[Entry]) -> str:
    """The graph as a Mermaid flowchart."""
    boxes, arrows = _graph(entries)
    lines = []
    for box in boxes:
        label = "<br>".join(map(_mermaid_text, box.lines))
        outline = f'["{label}"]' if box.is_op else f'(["{label}"])'
        lines.append(f"{box.key}{outline}:::{box.kind}")
    for start, end, has_gradient in arrows:
        lines.append(f"{start} {'-->' if has_gradient else '-.->'} {end}")
    for kind, fill in _FILLS.items():
        lines.append(f"classDef {kind} fill:{fill},stroke:#6b7280,color:#000")
    return "\n  ".join(["flowchart TD", *lines]) + "\n"


def _graph(entries: Sequence[Entry]) -> tuple[list[_Shape], list[_Arrow]]:
    boxes: dict[Value, _Shape] = {}
    arrows = []

    def add_box(value: Value, lines: list[str], is_op: bool) -> None:
        kind = ("op" if is_op else "leaf") if value.requires_grad else "constant"
        boxes[value] = _Shape(f"n{len(boxes)}", lines, is_op, kind)

    for entry in entries:
        for value in entry.inputs:
            if value not in boxes:
                add_box(value, [value.name, str(value.shape)][: 2 if value.shape else 1], False)
        saved = f", saves {in_bytes(entry.saved_bytes)}" if entry.saved_bytes else ""
        names = ", ".join(value.name for value in entry.results)
        lines = [f"{names} = {entry.name}", f"{entry.shape}{saved}"]
        add_box(entry.result, lines, True)
        boxes |= dict.fromkeys(entry.results, boxes[entry.result])
        for value in entry.inputs:
            has_gradient = value.requires_grad and entry.result.requires_grad
            arrows.append(_Arrow(boxes[value].key, boxes[entry.result].key, has_gradient))
    return list({box.key: box for box in boxes.values()}.values()), arrows


def _dot_text(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities, even between quotes."""
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def _mermaid_text(text: str) -> str:
    """Mermaid reads HTML and Markdown between quotes, so most punctuation goes as its code."""
    harmless_or_other = r"([^\W_]|[ ,()=]|(?<=[^\W_])[._](?=[^\W_]))|(.)"
    coded = re.sub(harmless_or_other, lambda m: m[1] or f"#{ord(m[2])};", printable(text))
    return coded or " "

"""Pictures that need no library: a Tape as SVG, Graphviz or Mermaid text, and a bar chart.

A Tape's SVG has a row for each record. The leaves stand on the left, beside the record that first
uses them. Arrows run in the gaps between the columns, so none crosses a box.
"""

from __future__ import annotations

import base64
import html
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from minidl.compiler.tracer import Value
from minidl.explain.tables import in_bytes, one_line

if TYPE_CHECKING:
    from minidl.explain.tape import RecordedOp

MOST_RECORDS = 60

LETTER, LINE, MARGIN = 7.9, 18, 8  # in pixels, for 13-pixel monospace type
ROW_GAP, COLUMN_GAP, TOP, BAR = 24, 64, 34, 200
COLOURS = {  # of the edge and of the fill
    "leaf": ("#17722f", "#d0f2d8"),
    "constant": ("#656d76", "#f0f2f5"),
    "forward": ("#0b5cc4", "#d3e7ff"),
    "backward": ("#b54700", "#ffe0c2"),
}


class Numbers(NamedTuple):
    """As text: the `values`, their latest `gradients`, and what each record `sent` its inputs."""

    values: dict[Value, str]
    gradients: dict[Value, str]
    sent: dict[RecordedOp, list[tuple[Value, str]]]


@dataclass(eq=False)
class _Box:
    lines: list[str]
    kind: str
    top: float = 0
    left: float = 0
    right: float = 0

    @property
    def bottom(self) -> float:
        return self.top + LINE * len(self.lines) + 2 * MARGIN

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


def _kind(value: Value, is_leaf: bool) -> str:
    return "constant" if not value.requires_grad else "leaf" if is_leaf else "forward"


def _carries_gradient(value: Value, op: RecordedOp) -> bool:
    return value.requires_grad and op.result.requires_grad


# SVG


class Svg(str):
    """The text of an SVG file, which a notebook displays as its picture."""

    def _repr_html_(self) -> str:
        # As an image, it also shows in a notebook that is not trusted.
        source = "data:image/svg+xml;base64," + base64.b64encode(self.encode()).decode()
        return f'<img src="{source}" alt="A picture of values and gradients">'


def to_svg(ops: Sequence[RecordedOp], numbers: Numbers) -> str:
    """The first `MOST_RECORDS` of the `ops`, from top to bottom."""
    values, gradients, sent = numbers
    boxes: dict[Value, _Box] = {}  # a record's box goes by each of its results
    leaves, forward, backward, bottom = [], [], [], float(TOP)
    for op in ops[:MOST_RECORDS]:
        leaf_top = bottom
        for x in op.inputs:
            if x not in boxes and x.name != values[x]:  # a plain number is in the record already
                lines = [x.name, f"value {values[x]}"]
                lines += [f"grad  {gradients[x]}"] if x in gradients else []
                boxes[x] = _Box(lines, _kind(x, is_leaf=True), leaf_top)
                leaves.append(boxes[x])
                leaf_top = boxes[x].bottom + MARGIN
        lines = [str(op), *(f"value {values[y]}" for y in op.results)]
        forward.append(_Box(lines, _kind(op.result, is_leaf=False), bottom))
        boxes |= dict.fromkeys(op.results, forward[-1])
        lines = [f"{y.name} gets {gradients[y]}" for y in op.results if y in gradients]
        lines += [f"sends {x.name}: {grad}" for x, grad in sent.get(op, [])]
        backward += [_Box(lines, "backward", bottom)] if lines else []
        bottom = max(leaf_top, *(box.bottom + ROW_GAP for box in [forward[-1], *backward[-1:]]))

    parts, left = [], 2.0 * MARGIN
    for title, column in ("Inputs", leaves), ("Forward ↓", forward), ("Backward ↑", backward):
        if column:
            letters = max(len(one_line(line)) for box in column for line in [title, *box.lines])
            for box in column:
                box.left, box.right = left, left + letters * LETTER + 2 * MARGIN
            parts += [_text(left, TOP - 12, title, bold=True), *map(_rectangle, column)]
            left = column[0].right + COLUMN_GAP
    for op, end, above in zip(ops, forward, [None, *forward], strict=False):
        for x in filter(boxes.get, dict.fromkeys(op.inputs)):
            parts.append(_arrow(boxes[x], end, boxes[x] is above, _carries_gradient(x, op)))
    if len(ops) > MOST_RECORDS:
        parts.append(_text(2 * MARGIN, bottom, f"{len(ops) - MOST_RECORDS} more records"))
        bottom += LINE
    return _document(left, bottom, parts)


def bar_chart(rows: Sequence[tuple[str, float, float]], *titles: str) -> Svg:
    """For each named row a forward and a backward bar, under `titles`, on one logarithmic scale."""
    powers = [math.log10(x) for row in rows for x in row[1:] if 0 < x < math.inf]
    low, high = min(powers, default=0) - 1, max(powers, default=0)
    start = LETTER * max((len(one_line(name)) for name, *_ in rows), default=0) + 3 * MARGIN
    column = BAR + 10 * LETTER  # with room for the number
    parts = [_text(start + i * column, TOP - 12, x, bold=True) for i, x in enumerate(titles)]
    for index, (name, forward, backward) in enumerate(rows):
        top = TOP + LINE * index
        parts.append(_text(MARGIN, top + 12, name))
        for left, size, kind in (start, forward, "forward"), (start + column, backward, "backward"):
            width = BAR * (math.log10(size) - low) / (high - low) if 0 < size < math.inf else 0
            outline = f"M{left:.0f} {top}h{width:.0f}v14H{left:.0f}"
            parts.append(f'<path d="{outline}" fill="{COLOURS[kind][0]}"/>')
            parts.append(_text(left + width + 4, top + 12, f"{size:.1e}"))
    return Svg(_document(start + 2 * column, TOP + LINE * len(rows) + MARGIN, parts))


def _document(width: float, height: float, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="13">\n'
        '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" '
        'orient="auto"><path d="M0 0L8 4L0 8z" fill="#444"/></marker>\n'
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _arrow(start: _Box, end: _Box, is_next: bool, has_gradient: bool) -> str:
    """From an input to its record. It is dashed if it carries no gradient."""
    is_leaf = start.left < end.left
    tip, bend = (end.left, -COLUMN_GAP / 2) if is_leaf else (end.right, COLUMN_GAP)
    x0, y0, x1, y1, turn = map(round, (start.right, start.middle, tip, end.middle, tip + bend))
    path = f"M{x0} {y0}C{turn} {y0} {turn} {y1} {x1} {y1}"
    if is_next:
        path = f"M{(end.left + end.right) / 2:.0f} {start.bottom}V{end.top}"
    dashes = "" if has_gradient else ' stroke-dasharray="4 3"'
    stroke = f'stroke="#444" stroke-width="1.5" marker-end="url(#tip)"{dashes}'
    return f'<path d="{path}" fill="none" {stroke}/>'


def _rectangle(box: _Box) -> str:
    edge, fill = COLOURS[box.kind]
    lines = [
        _text(box.left + MARGIN, box.top + MARGIN + LINE * index + 13, line, bold=index == 0)
        for index, line in enumerate(box.lines)
    ]
    return (
        f'<rect x="{box.left:.0f}" y="{box.top:.0f}" width="{box.right - box.left:.0f}" '
        f'height="{box.bottom - box.top:.0f}" rx="4" stroke="{edge}" fill="{fill}"/>'
        + "".join(lines)
    )


def _text(x: float, y: float, words: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    text = html.escape(one_line(words))
    return f'<text x="{x:.0f}" y="{y:.0f}" xml:space="preserve"{weight}>{text}</text>'


# Graphviz and Mermaid


def to_dot(ops: Sequence[RecordedOp]) -> str:
    """The graph for Graphviz."""
    lines = ['node [fontname="Helvetica", fontsize=11, style=filled, color="#6b7280"]']
    for key, box, inputs in _graph(ops):
        label, shape = r"\n".join(map(_dot_text, box.lines)), "box" if inputs else "ellipse"
        lines.append(f'{key} [label="{label}", shape={shape}, fillcolor="{COLOURS[box.kind][1]}"]')
        lines += [f"{x} -> {key}{'' if is_solid else ' [style=dashed]'}" for x, is_solid in inputs]
    return "\n  ".join(["digraph tape {", *lines]) + "\n}\n"


def to_mermaid(ops: Sequence[RecordedOp]) -> str:
    """The graph as a Mermaid flowchart."""
    lines = []
    for key, box, inputs in _graph(ops):
        label = "<br>".join(map(_mermaid_text, box.lines))
        outline = f'["{label}"]' if inputs else f'(["{label}"])'
        lines.append(f"{key}{outline}:::{box.kind}")
        lines += [f"{x} {'-->' if is_solid else '-.->'} {key}" for x, is_solid in inputs]
    for kind, (edge, fill) in COLOURS.items():
        lines.append(f"classDef {kind} fill:{fill},stroke:{edge},color:#000")
    return "\n  ".join(["flowchart TD", *lines]) + "\n"


def _graph(ops: Sequence[RecordedOp]) -> Iterator[tuple[str, _Box, list[tuple[str, bool]]]]:
    """Each box with its key, and with its inputs' keys and whether a gradient flows to them."""
    keys: dict[Value, str] = {}
    for op in ops:
        for x in op.inputs:
            if x not in keys:
                keys[x] = f"n{len(keys)}"
                lines = [x.name, str(x.shape)] if x.shape else [x.name]
                yield keys[x], _Box(lines, _kind(x, is_leaf=True)), []
        keys |= dict.fromkeys(op.results, f"n{len(keys)}")
        saved = f", saves {in_bytes(op.saved_bytes)}" if op.saved_bytes else ""
        lines = [f"{', '.join(y.name for y in op.results)} = {op.name}", f"{op.shape}{saved}"]
        inputs = [(keys[x], _carries_gradient(x, op)) for x in op.inputs]
        yield keys[op.result], _Box(lines, _kind(op.result, is_leaf=False)), inputs


def _dot_text(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities, even between quotes."""
    return one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def _mermaid_text(text: str) -> str:
    """Mermaid reads HTML and Markdown between quotes, so most punctuation goes as its code."""
    harmless_or_other = r"([^\W_]|[ ,()=]|(?<=[^\W_])[._](?=[^\W_]))|(.)"
    coded = re.sub(harmless_or_other, lambda m: m[1] or f"#{ord(m[2])};", one_line(text))
    return coded or " "

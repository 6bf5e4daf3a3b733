"""A Tape's graph in the DOT and Mermaid languages."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from minidl.explain.entries import Entry
from minidl.explain.tables import in_bytes, printable
from minidl.graph import Value

# Fills: an op and a leaf that a gradient reaches, and whatever it does not reach.
_FILLS = {"op": "#dbeafe", "leaf": "#fde68a", "constant": "#f3f4f6"}


class _Box(NamedTuple):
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


def _graph(entries: Sequence[Entry]) -> tuple[list[_Box], list[_Arrow]]:
    boxes: dict[Value, _Box] = {}
    arrows = []

    def add_box(value: Value, lines: list[str], is_op: bool) -> None:
        kind = ("op" if is_op else "leaf") if value.requires_grad else "constant"
        boxes[value] = _Box(f"n{len(boxes)}", lines, is_op, kind)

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

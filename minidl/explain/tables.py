"""Reports as tables: plain text for a terminal, and HTML for a notebook."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    """Rows of text under a header, and lines below them. `numeric` columns align right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str]
    footer: Sequence[str]

    def text(self) -> str:
        """The table in aligned columns."""
        rows = [list(map(one_line, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = [
                cell.rjust(width) if title in self.numeric else cell.ljust(width)
                for cell, title, width in zip(row, self.header, widths, strict=True)
            ]
            lines.append("  ".join(cells).rstrip())
        rule = "-" * max(map(len, lines))
        return "\n".join([lines[0], rule, *lines[1:], rule, *map(one_line, self.footer)])

    def html(self) -> str:
        """The table as HTML that loads nothing, and takes its colours from the page."""

        def line(tag: str, row: Sequence[str]) -> str:
            cells = ""
            for cell, title in zip(row, self.header, strict=True):
                side = "right" if title in self.numeric else "left"
                style = f"text-align:{side};padding:2px 10px;white-space:pre"
                cells += f'<{tag} style="{style}">{escape(one_line(cell))}</{tag}>'
            return f'<tr style="border-bottom:1px solid #8884">{cells}</tr>'

        body = "\n".join(line("td", row) for row in self.rows)
        footer = "<br>".join(escape(one_line(note)) for note in self.footer)
        # The classes stop a notebook from typesetting a name that has dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font:13px/1.5 monospace">'
            '<table style="border-collapse:collapse;font:inherit">'
            f"<thead>{line('th', self.header)}</thead>\n<tbody>{body}</tbody></table>"
            f'<p style="margin:6px 10px">{footer}</p></div>'
        )


class Report:
    """Something that prints as its table, and displays as it in a notebook."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def one_line(text: str) -> str:
    """`text` on one line, with control characters spelt as in Python."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def in_bytes(count: int) -> str:
    """A size such as "12 B" or "3.5 MiB"."""
    for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"

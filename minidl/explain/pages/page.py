"""Puts a page's data, styles and scripts into one HTML document."""

import html
import json
import os
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minidl._support.files import atomic_write


@dataclass(frozen=True)
class Page:
    """A self-contained HTML document. A notebook shows it, and `save` writes it to a file."""

    title: str
    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to `path`. After a failure, an earlier file there is still whole."""
        with atomic_write(path) as file:
            file.write(self.html.encode(errors="replace"))

    def _repr_html_(self) -> str:
        # The frame keeps our styles and scripts apart from the notebook's. A notebook that is not
        # trusted removes it, and then the line of text stays.
        return (
            f"<div><p>{html.escape(self.title)}: run this cell to see the page.</p>"
            f'<iframe title="{html.escape(self.title)}" srcdoc="{html.escape(self.html)}" '
            f'sandbox="allow-scripts" onload="{html.escape(_asset("frame.js"))}" '
            'style="width: 100%; height: 640px; border: 0"></iframe></div>'
        )


def build(title: str, data: dict[str, Any], style: str, scripts: Sequence[str]) -> Page:
    """A page whose `scripts` display `data`. `style` and `scripts` name files in `assets`."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    document = string.Template(_asset("page.html")).substitute(
        title=html.escape(title),
        data=text.replace("<", "\\u003c"),  # so that no label can end the script element
        style=_asset("page.css") + _asset(style),
        script="\n".join(map(_asset, ["dom.js", *scripts])),
    )
    return Page(title, document)


def _asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")

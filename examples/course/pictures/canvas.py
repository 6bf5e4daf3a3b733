"""Just enough SVG for images, grids of numbers, boxes and arrows."""

import html
import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

# Each colour is a strong tone for lines and words, and a pale one to fill with.
COLOURS = {
    "ink": ("#1f2328", "#ffffff"),
    "grey": ("#656d76", "#f0f2f5"),
    "blue": ("#0b5cc4", "#d3e7ff"),
    "orange": ("#b54700", "#ffe0c2"),
    "green": ("#17722f", "#d0f2d8"),
    "purple": ("#7440cf", "#eadcff"),
}
WIDTH = 860
RULE = "#c2c9d1"


class Canvas:
    """A picture on a white card of its own, so that it reads the same on light and dark pages."""

    def __init__(self, height: int, description: str) -> None:
        self.parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" '
            'font-size="16" text-anchor="middle" role="img">',
            f"<title>{html.escape(description)}</title>",
            f'<rect x="1" y="1" width="{WIDTH - 2}" height="{height - 2}" rx="10" fill="#fff" '
            f'stroke="{RULE}"/>',
        ]

    def svg(self) -> str:
        """In ASCII, because JupyterLite shows no picture that has other characters."""
        return "\n".join([*self.parts, "</svg>\n"]).encode("ascii", "xmlcharrefreplace").decode()

    def text(self, x: float, y: float, words: str, colour: str = "ink", style: str = "") -> None:
        """Words centred on `(x, y)`. `style` may hold "bold", "small", "left" and "right"."""
        styles = {
            "bold": ' font-weight="bold"',
            "small": ' font-size="14"',
            "left": ' text-anchor="start"',
            "right": ' text-anchor="end"',
        }
        extra = "".join(styles[name] for name in style.split())
        self.parts.append(
            f'<text x="{x:g}" y="{y + 5.5:g}" fill="{COLOURS[colour][0]}"{extra}>'
            f"{html.escape(words)}</text>"
        )

    def box(
        self, x: float, y: float, width: float, height: float, colour: str, filled: bool = True
    ) -> None:
        """A pale box with a thin edge, or only a thick outline."""
        strong, pale = COLOURS[colour]
        paint = f'fill="{pale}"' if filled else 'fill="none" stroke-width="2.5"'
        self.parts.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="4" '
            f'stroke="{strong}" {paint}/>'
        )

    def dot(self, x: float, y: float, colour: str) -> None:
        self.parts.append(
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3.5" fill="{COLOURS[colour][0]}"/>'
        )

    def image(self, x: float, y: float, pixels: ArrayLike, size: int) -> None:
        """Ink from 0 to 1, with the top left corner at `(x, y)`. A pixel is `size` wide."""
        ink = np.asarray(pixels)
        self.box(x, y, size * ink.shape[1], size * ink.shape[0], "ink")
        for row, column in np.argwhere(ink):
            self.parts.append(
                f'<path d="M{x + size * column:g} {y + size * row:g}h{size}v{size}h-{size}z" '
                f'opacity="{ink[row, column]:.2f}" shape-rendering="crispEdges"/>'
            )

    def rule(self, x: float, top: float, bottom: float) -> None:
        """A thin upright line between two panels."""
        self.parts.append(f'<path d="M{x:g} {top:g}V{bottom:g}" stroke="{RULE}"/>')

    def line(self, points: Iterable[tuple[float, float]], colour: str, width: float = 2.5) -> None:
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        self.parts.append(
            f'<polyline points="{corners}" fill="none" stroke="{COLOURS[colour][0]}" '
            f'stroke-width="{width:g}" stroke-linejoin="round"/>'
        )

    def arrow(self, x0: float, y0: float, x1: float, y1: float, colour: str = "grey") -> None:
        strong, angle = COLOURS[colour][0], math.degrees(math.atan2(y1 - y0, x1 - x0))
        length = math.hypot(x1 - x0, y1 - y0)
        self.parts.append(
            f'<path transform="translate({x1:g} {y1:g}) rotate({angle:.1f})" '
            f'd="M{-length:.1f} 0H-9V-4L-1 0L-9 4V0" fill="{strong}" stroke="{strong}" '
            'stroke-width="2" stroke-linejoin="round"/>'
        )

    def grid(
        self,
        x: float,
        y: float,
        values: ArrayLike,
        title: str = "",
        colour: Callable[[int, int], str] = lambda row, column: "ink",
        cell: tuple[int, int] = (36, 36),
    ) -> None:
        """A matrix with its top left corner at `(x, y)`. Grey cells also get grey numbers."""
        matrix, (width, height) = np.atleast_2d(np.asarray(values)), cell
        if title:
            self.text(x + width * matrix.shape[1] / 2, y - 16, title)
        for (row, column), value in np.ndenumerate(matrix):
            left, top, name = x + column * width, y + row * height, colour(row, column)
            self.parts.append(
                f'<rect x="{left:g}" y="{top:g}" width="{width}" height="{height}" '
                f'fill="{COLOURS[name][1]}" stroke="{RULE}"/>'
            )
            number = f"{value:g}".replace("-", "\N{MINUS SIGN}")
            self.text(left + width / 2, top + height / 2, number, name if name == "grey" else "ink")

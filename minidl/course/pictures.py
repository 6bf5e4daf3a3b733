"""Draws digits, filters, feature maps and curves as SVG, with nothing but NumPy."""

import base64
import html
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from minidl._support.files import atomic_write
from minidl.core import Array, Tensor

WIDTH, MARGIN, GAP, SHADES = 860, 20, 6, 12
INK, GREY, BLUE, ORANGE = "#1f2328", "#c2c9d1", "#0b5cc4", "#b54700"


class Picture:
    """Panels on a white card, set like words on a page. A notebook shows it.

    `size` is the greatest height of a map, in the picture's own pixels.
    """

    def __init__(self, size: int = 70) -> None:
        self.size = size
        self._elements: list[str] = []
        self._left, self._top, self._bottom = float(MARGIN), 0.0, 0.0

    def maps(self, title: str, values: Any, labels: Sequence[str] = ()) -> Self:
        """Add the maps `(..., H, W)`, side by side and on one scale. White is 0.

        If any value is negative, those are orange and the positive ones blue.
        """
        array = np.atleast_2d(values.numpy() if isinstance(values, Tensor) else values)
        array = np.nan_to_num(array.astype(float)).reshape(-1, *array.shape[-2:])
        shades = np.rint(SHADES * (array / (abs(array).max() or 1))).astype(int)
        count, rows, columns = array.shape
        across = min(count, 16)
        pixel = min(self.size / rows, ((WIDTH - 2 * MARGIN) / across - GAP) / columns)
        step_x, step_y = columns * pixel + GAP, rows * pixel + GAP + 16 * bool(labels)
        left, top = self._panel(title, across * step_x, math.ceil(count / across) * step_y)
        for index, each in enumerate(shades):
            x, y = left + index % across * step_x, top + index // across * step_y
            self._elements.append(_map(each, x, y, pixel, BLUE if array.min() < 0 else INK))
            if index < len(labels):
                self._text(x + columns * pixel / 2, y + rows * pixel + 15, labels[index])
        return self

    def chart(self, title: str, x_label: str, x: Any, lines: Mapping[str, Any]) -> Self:
        """Add up to three named lines over `x`. A second row in a line's values is drawn dashed."""
        left, top = self._panel(title, 260, 185 + 17 * len(lines))
        ticks_x, ticks_y = _ticks(x), _ticks(np.concatenate([np.ravel(y) for y in lines.values()]))

        def to_x(values: Any) -> Any:
            return np.interp(values, ticks_x[[0, -1]], [left + 32, left + 245]).round(1)

        def to_y(values: Any) -> Any:
            return np.interp(values, ticks_y[[0, -1]], [top + 145, top + 5]).round(1)

        for tick in ticks_y:
            self._line(to_x(ticks_x), to_y(np.full_like(ticks_x, tick)), f'stroke="{GREY}"')
            self._text(left + 14, to_y(tick) + 4, f"{tick:g}")
        for tick in ticks_x:
            self._text(to_x(tick), top + 161, f"{tick:g}")
        self._text(left + 138, top + 177, x_label)
        for index, (name, rows) in enumerate(lines.items()):
            colour = (BLUE, ORANGE, INK)[index]
            for y, dashes in zip(np.atleast_2d(rows), ("none", "4 3"), strict=False):
                style = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
                self._line(to_x(x), to_y(np.nan_to_num(y, nan=np.inf)), style)
            self._text(left + 138, top + 195 + 17 * index, name, f'fill="{colour}"')
        return self

    def svg(self) -> str:
        """The picture in ASCII, because JupyterLite shows none that has other characters."""
        size = f"{WIDTH} {self._bottom + MARGIN / 2:.0f}"
        start = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {size}" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}" '
            'text-anchor="middle"><rect width="100%" height="100%" rx="10" fill="#fff"/>'
        )
        text = "\n".join([start, *self._elements, "</svg>\n"])
        return text.encode("ascii", "xmlcharrefreplace").decode()

    def save(self, path: str | Path) -> None:
        """Write the picture as an SVG file, which any browser opens."""
        with atomic_write(path) as file:
            file.write(self.svg().encode())

    def _repr_html_(self) -> str:
        source = "data:image/svg+xml;base64," + base64.b64encode(self.svg().encode()).decode()
        return f'<img src="{source}" alt="Maps and curves of a network" style="max-width: 100%">'

    def _panel(self, title: str, width: float, height: float) -> tuple[float, float]:
        """Write a title beside the last panel, or else below it. Returns the corner under it."""
        width = max(width, 7.5 * len(title))
        if self._left + width > WIDTH - MARGIN:
            self._left, self._top = MARGIN, self._bottom
        left, top = self._left, self._top + 36
        self._text(left, top - 9, title, 'text-anchor="start" font-size="14" font-weight="bold"')
        self._left, self._bottom = left + width + MARGIN, max(self._bottom, top + height)
        return left, top

    def _text(self, x: float, y: float, words: str, style: str = "") -> None:
        self._elements.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(words)}</text>')

    def _line(self, xs: Array, ys: Array, style: str) -> None:
        points = " ".join(f"{x},{y}" for x, y in zip(xs, ys, strict=True))
        self._elements.append(f'<polyline points="{points}" fill="none" {style}/>')


def show(**maps: Any) -> Picture:
    """A picture of each keyword's maps, a Tensor or an array `(..., H, W)`, under that name."""
    count = sum(math.prod(np.shape(values)[:-2]) for values in maps.values())
    picture = Picture(145 if count <= 5 else 70)
    for name, values in maps.items():
        picture.maps(name.replace("_", " "), values)
    return picture


def _map(shades: Array, x: float, y: float, pixel: float, positive: str) -> str:
    """One path for each shade, in which a pixel is a stroke as long as it is wide."""
    rows, columns = shades.shape
    place = f"translate({x:.1f} {y + pixel / 2:.1f}) scale({pixel:.3f})"
    parts = [f'<g transform="{place}" fill="none" shape-rendering="crispEdges">']
    for shade in np.unique(shades[shades != 0]):
        strokes = "".join(f"M{column} {row}h1" for row, column in np.argwhere(shades == shade))
        colour, opacity = positive if shade > 0 else ORANGE, abs(shade) / SHADES
        parts.append(f'<path d="{strokes}" stroke="{colour}" stroke-opacity="{opacity:.2f}"/>')
    frame = f'stroke="{GREY}" stroke-width="{1 / pixel:.3f}"'
    return "".join([*parts, f'<rect y="-0.5" width="{columns}" height="{rows}" {frame}/></g>'])


def _ticks(values: Any) -> Array:
    """A few round numbers that reach over the finite values."""
    finite = np.asarray(values, float)[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    least = (high - low or 1) / 5
    step = min(x for x in 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10]) if x >= least)
    return step * np.arange(np.floor(low / step), np.ceil(max(high, low + step) / step) + 1)

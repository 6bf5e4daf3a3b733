"""Reads CSV files that hold one image per row, as people and spreadsheets save them."""

import codecs
import csv
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.parts import MAX_LABEL, Part, Shape, words_of
from minidl.data.streams import check_size, open_unpacked, unpacked_chunks

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "character"}
ID_NAMES = {"", "id", "image id", "imageid", "index", "unnamed 0", "file", "filename", "file name"}
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
SAMPLE_LINES = 50  # the layout is inferred from this many
BLOCK_LINES = 500

Line = tuple[int, str]  # its number in the file, and its text


@dataclass
class Layout:
    """How a table is laid out. Columns count from 0."""

    separator: str | None  # None for runs of spaces
    header: list[str] | None
    width: int
    label_column: int | None
    pixel_columns: list[int]


def read_table(path: Path, shape: Shape | None, limit: int) -> Part:
    """The pixel rows `(N, H * W * C)` and the labels of a CSV file, gzipped or not."""
    lines = _read_lines(path, limit)
    try:
        layout, start = _infer_layout(lines[:SAMPLE_LINES], shape)
        rows = lines[start:]
        if not rows:
            raise ValueError("has a header but no rows of pixels")
        check_size("the table", len(rows) * len(layout.pixel_columns), limit)
        pixels, labels = _parse_rows(rows, layout)
        return Part(path, pixels, _parse_labels(labels, pixels, layout))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_lines(path: Path, limit: int) -> list[Line]:
    """The lines that hold more than separators."""
    for _ in unpacked_chunks(path, limit):  # a dry run: gzip does not state the size it unpacks to
        pass
    with open_unpacked(path) as stream:
        text = _decode(stream.read())
    lines = enumerate(text.splitlines(), start=1)
    return [(number, line) for number, line in lines if line.strip(' \t,;|"\x1a\xa0')]


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return content.decode("utf-32", "replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")  # what Excel writes on Windows


def _cells(text: str, separator: str | None) -> list[str]:
    """The cells of a line, without the empty ones at its end."""
    text = text if separator else text.strip()
    row = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))  # pixels stay below 1,000, so a comma is a decimal one
    except ValueError:
        return None


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(_number(cell) is not None for cell in cells) > len(cells)


# The layout


def _infer_layout(sample: list[Line], shape: Shape | None) -> tuple[Layout, int]:
    """The layout, and the position in `sample` of the first row of pixels."""
    longest = max((text for _, text in sample), key=lambda text: len(re.findall(r"\d", text)))
    separator = next((mark for mark in ";\t|," if longest.count(mark) >= 3), None)
    rows = [_cells(text, separator) for _, text in sample]
    widths = Counter(len(row) for row in rows if len(row) >= 4 and _mostly_numbers(row))
    if not widths:
        raise ValueError("expected one image per row, but found no rows of pixels")
    width = max(widths, key=lambda width: (widths[width], width))

    # Whatever stands above the first row of numbers is a title or, if it is as wide, the header.
    start = next(i for i, row in enumerate(rows) if len(row) > 1 and _mostly_numbers(row))
    start += _counts_columns(rows[start])
    header = rows[start - 1] if start and 2 * len(rows[start - 1]) > width else None
    if header is not None and len(header) > width:
        width = len(header)  # an empty last column, or short rows, which are refused later
    return Layout(separator, header, width, *_assign_columns(header, width, shape)), start


def _counts_columns(row: list[str]) -> bool:
    """Whether this is a header of column numbers, such as pandas writes: `label,0,1,2,...`."""
    names = [_name(cell) for cell in row if not cell.isdecimal()]
    numbers = [int(cell) for cell in row if cell.isdecimal()]
    first = 1 if numbers[:1] == [1] and (names or len(numbers) > 255) else 0
    in_order = len(numbers) >= 4 and numbers == list(range(first, first + len(numbers)))
    return in_order and all(name in LABEL_NAMES | ID_NAMES for name in names)


def _name(cell: str) -> str:
    return " ".join(words_of(cell))


def _assign_columns(
    header: list[str] | None, width: int, shape: Shape | None
) -> tuple[int | None, list[int]]:
    """The label column and the pixel columns. Row numbers and file names are neither."""
    names = {} if header is None else dict(enumerate(map(_name, header)))
    columns = [column for column in range(width) if names.get(column) not in ID_NAMES]
    named = [column for column in columns if names.get(column) in LABEL_NAMES]
    if len(named) > 1:
        raise ValueError(f"has several label columns: {', '.join(names[i] for i in named)}")

    pixel_count = math.prod(shape) if shape else math.isqrt(len(columns)) ** 2
    if named:
        label = named[0]
    elif len(columns) == pixel_count + 1:  # one column too many: the first, or the odd name out
        first, second, last = (re.sub(r"\d+", "0", names.get(columns[i], "")) for i in (0, 1, -1))
        label = columns[-1] if first == second != last else columns[0]
    else:
        return None, columns
    return label, [column for column in columns if column != label]


# The rows


def _parse_rows(rows: list[Line], layout: Layout) -> tuple[NDArray[Any], list[Line]]:
    """The pixels, as uint8 if all are whole numbers, and the text of the label column."""
    blocks, labels = [], []
    for start in range(0, len(rows), BLOCK_LINES):
        block = rows[start : start + BLOCK_LINES]
        pixels, block_labels = _parse_quickly(block, layout) or _parse_carefully(block, layout)
        whole = pixels.astype(np.uint8)
        blocks.append(whole if (whole == pixels).all() else pixels)
        labels += block_labels
    return np.concatenate(blocks), labels


def _parse_quickly(rows: list[Line], layout: Layout) -> tuple[NDArray[Any], list[Line]] | None:
    """NumPy's parser, for rows that are flawless. None if these are not."""
    labels: list[str] = []

    def keep_label(cell: str) -> int:
        labels.append(cell.strip())
        return 0

    others = set(range(layout.width)) - set(layout.pixel_columns)
    try:
        table = np.loadtxt(
            [text for _, text in rows],
            np.float32,
            comments=None,
            delimiter=layout.separator,
            converters={i: keep_label if i == layout.label_column else len for i in others},
            quotechar='"',
            ndmin=2,
        )
    except ValueError:
        return None
    if table.shape != (len(rows), layout.width) or any('"' in label for label in labels):
        return None
    pixels = table.take(layout.pixel_columns, axis=1)
    if not 0 <= pixels.min() <= pixels.max() <= 255:
        return None
    return pixels, [(number, label) for (number, _), label in zip(rows, labels, strict=False)]


def _parse_carefully(rows: list[Line], layout: Layout) -> tuple[NDArray[Any], list[Line]]:
    """Cell by cell: this takes decimal commas and ragged ends, and says where a fault is."""
    pixels, labels = [], []
    for number, text in rows:
        cells = _cells(text, layout.separator)
        if cells == layout.header:  # files joined end to end
            continue
        if not layout.pixel_columns[-1] < len(cells) <= layout.width:
            raise ValueError(f"line {number} has {len(cells)} columns, expected {layout.width}")
        cells += [""] * (layout.width - len(cells))
        values = [_number(cells[column]) for column in layout.pixel_columns]
        for column, value in zip(layout.pixel_columns, values, strict=True):
            if value is None or not 0 <= value <= 255:
                raise ValueError(
                    f"line {number}, column {column + 1}: "
                    f"{cells[column][:40]!r} is not a pixel value from 0 to 255"
                )
        pixels.append(values)
        if layout.label_column is not None:
            labels.append((number, cells[layout.label_column]))
    return np.array(pixels, np.float32).reshape(-1, len(layout.pixel_columns)), labels


def _parse_labels(cells: list[Line], pixels: NDArray[Any], layout: Layout) -> NDArray[Any] | None:
    """Class numbers, class names, or None if there is no label column or it is empty."""
    counts = Counter(text for _, text in cells)
    if all(text.lower() in MISSING for text in counts):
        return None
    values = {text: _number(text) for text in counts}
    numbered = 2 * sum(counts[text] for text in counts if values[text] is not None) > len(cells)
    for number, text in cells:
        value = values[text]
        if text.lower() in MISSING:
            raise ValueError(f"line {number} has no label")
        if value is None:  # among numbers, a word that occurs once is a slip, not a class
            valid = len(text) <= 200 and not (numbered and counts[text] == 1)
        else:
            valid = value.is_integer() and 0 <= value <= MAX_LABEL
        if not valid:
            raise ValueError(
                f"line {number}: the label {text[:40]!r} is not a whole number from 0 to "
                f"{MAX_LABEL:,}, nor a class name"
            )
    if None in values.values():
        return np.array([text for _, text in cells])

    labels = np.array([values[text] for _, text in cells], np.int64)
    if layout.header is None and not labels.any() and np.ptp(pixels[:, -1]) > 0:
        raise ValueError(
            "the first column is always 0, so the labels may be in the last. "
            'Add a header that names the "label" column'
        )
    return labels

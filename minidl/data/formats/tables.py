"""Reads CSV files that hold one image per row, as people and spreadsheets save them."""

import codecs
import csv
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.formats.table_layout import (
    Layout,
    Line,
    infer_layout,
    parse_number,
    plain_name,
    split_cells,
)
from minidl.data.parts import MAX_LABEL, Part, Shape
from minidl.data.streams import check_size, open_unpacked, unpacked_chunks

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
SAMPLE_LINES = 50  # the layout is inferred from this many
BLOCK_LINES = 500


def read_table(path: Path, shape: Shape | None, limit: int) -> Part:
    """The pixel rows `(N, H * W * C)` and the labels of a CSV file, gzipped or not."""
    lines = _read_lines(path, limit)
    try:
        layout, start = infer_layout(lines[:SAMPLE_LINES], shape)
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
        text = unicodedata.normalize("NFKC", _decode(stream.read()))
    lines = enumerate(text.splitlines(), start=1)
    return [(number, line) for number, line in lines if line.strip(' \t,;|"\x1a')]


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return content.decode("utf-32", "replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")  # what Excel writes on Windows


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

    texts = [text for _, text in rows]
    is_whole = not any("." in text or "-" in text for text in texts)  # integers parse faster
    others = set(range(layout.width)) - set(layout.pixel_columns)
    try:
        table = np.loadtxt(
            texts,
            np.int32 if is_whole else np.float32,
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
        cells = split_cells(text, layout.separator)
        if cells == layout.header:  # files joined end to end
            continue
        if not max(layout.pixel_columns) < len(cells) <= layout.width:
            raise ValueError(f"line {number} has {len(cells)} columns, expected {layout.width}")
        cells += [""] * (layout.width - len(cells))
        values = [parse_number(cells[column]) for column in layout.pixel_columns]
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
    values = {text: parse_number(text) for text in counts}
    numbered = 2 * sum(counts[text] for text in counts if values[text] is not None) > len(cells)
    spellings = Counter(plain_name(text) for text in counts if len(text) > 1)
    for number, text in cells:
        value = values[text]
        if text.lower() in MISSING:
            raise ValueError(f"line {number} has no label")
        if value is None:  # a one-off among numbers, or "Cat" beside "cat", is a slip
            is_slip = counts[text] == 1 and (numbered or spellings[plain_name(text)] > 1)
            fault = "does not fit the other labels" if is_slip or len(text) > 200 else None
        else:
            is_class = value.is_integer() and 0 <= value <= MAX_LABEL
            fault = None if is_class else f"is not a whole number from 0 to {MAX_LABEL:,}"
        if fault:
            raise ValueError(f"line {number}: the label {text[:40]!r} {fault}")
    if None in values.values():
        return np.array([text for _, text in cells])

    labels = np.array([values[text] for _, text in cells], np.int64)
    if layout.header is None and not labels.any() and np.ptp(pixels[:, -1]) > 0:
        raise ValueError(
            "the first column is always 0, so the labels may be in the last. "
            'Add a header that names the "label" column'
        )
    return labels

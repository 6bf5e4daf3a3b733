"""Reads CSV files that hold one image per row, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.formats.label_table import naming_images
from minidl.data.formats.table_labels import LabelColumn
from minidl.data.formats.table_layout import Layout, infer_layout, parse_number, split_cells
from minidl.data.formats.table_text import Line, is_table_file, lines_of, read_text
from minidl.data.inventory import Inventory
from minidl.data.reading import Options, Part, Reading, one_per_split, split_of
from minidl.data.streams import check_size, read_head

ROW_OF_NUMBERS = re.compile(rb'(?:[,;|\t ]{1,4}"?-?\d[\d.eE+-]{0,30}"?){4}')
HEAD_BYTES = 1 << 18  # reaches past the header row of a wide table
SAMPLE_LINES = 50  # the layout is inferred from this many
BLOCK_CELLS = 400_000
FEWEST_PIXELS = 25  # beside other data, a narrower table is a log
WHICH_COLUMN = "Say which with label_column=0 or -1 (--label-column), or add a header"

Block = tuple[NDArray[Any], list[int], list[str]]  # pixels, and the lines' numbers and labels


def find(inventory: Inventory, options: Options) -> Reading | None:
    """A table for each part, among the notes and sample submissions that lie beside them."""
    heads = {
        x: read_head(x, HEAD_BYTES).replace(b"\0", b"")
        for x in inventory["text"]
        if is_table_file(x)
    }
    files = [path for path, head in heads.items() if ROW_OF_NUMBERS.search(head)]
    if files and not options.layout:
        of_images = [table.path for table in naming_images(inventory, options)]
        files = [path for path in files if path not in of_images]
    is_narrow = not any(
        re.search(rb"(?:\d[^\d\r\n]+){%d}" % FEWEST_PIXELS, heads[x]) for x in files
    )
    if not files or (
        is_narrow and inventory["image"] and not options.layout and len(inventory["image"]) > 1
    ):
        return None
    files = [path for path in files if split_of(*inventory.route(path))] or files

    def read() -> dict[str, Part]:
        chosen = one_per_split(inventory, files, options.limit)
        return {split: read_table(path, options) for split, path in chosen.items()}

    return Reading("the tables of pixels", files, read, "they may be logs" if is_narrow else "")


def read_table(path: Path, options: Options) -> Part:
    """The pixel rows `(N, H * W * C)` and the labels of a CSV file, gzipped or not."""
    lines = lines_of(read_text(path, options.limit))
    try:
        sample = list(itertools.islice(lines, SAMPLE_LINES))
        layout, start = infer_layout(sample, options)
        blocks, column, size = [], LabelColumn(), 0
        for pixels, numbers, cells in _parse(
            itertools.chain(sample[start:], lines), layout, options
        ):
            check_size("the table", size := size + pixels.size, options.limit)
            blocks.append(pixels)
            column.add(numbers, cells)
        if not size:
            raise ValueError("has a header but no rows of pixels")
        pixels = np.concatenate(blocks)
        if layout.one_hot:
            return Part(path, pixels[:, : -layout.one_hot], pixels[:, -layout.one_hot :])
        labels = column.labels()
        if layout.is_guess and labels is not None:
            _check_label_is_first(labels, pixels)
        return Part(path, pixels, labels)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(lines: Iterator[Line], layout: Layout, options: Options) -> Iterator[Block]:
    """The pixels are uint8 if they are written as whole numbers."""
    bounds = options.pixel_range
    while rows := list(itertools.islice(lines, BLOCK_CELLS // layout.width // 4 + 1)):
        if bounds is None:  # the first block tells
            block = _parse_quickly(rows, layout, (-1, 1))
            bounds = (-1, 1) if block is not None and block[0].min() < 0 else (0, 255)
        pixels, *labels = _parse_quickly(rows, layout, bounds) or _parse_carefully(
            rows, layout, bounds
        )
        is_whole = not pixels.size or (
            0 <= pixels.min() <= pixels.max() <= 255 and not (pixels % 1).any()
        )
        has_points = pixels.size and pixels.max() <= 1 and len(re.findall(r"\d\.0", rows[0][1])) > 1
        yield (pixels.astype(np.uint8) if is_whole and not has_points else pixels), *labels  # type: ignore[misc]


def _parse_quickly(rows: list[Line], layout: Layout, bounds: tuple[float, float]) -> Block | None:
    """NumPy's parser, for rows that are flawless. None if these are not."""
    labels: list[str] = []

    def keep_label(cell: str) -> int:
        labels.append(cell.strip())
        return 0

    numbers, texts = map(list, zip(*rows, strict=True))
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
    return (
        (pixels, numbers, labels)
        if bounds[0] <= pixels.min() <= pixels.max() <= bounds[1]
        else None
    )


def _parse_carefully(rows: list[Line], layout: Layout, bounds: tuple[float, float]) -> Block:
    """Cell by cell: this takes decimal commas and ragged ends, and says where a fault is."""
    pixels, numbers, labels, (low, high) = [], [], [], bounds
    for number, text in rows:
        cells = split_cells(text, layout.separator)
        if cells == layout.header:  # files joined end to end
            continue
        if not max(layout.pixel_columns) < len(cells) <= layout.width:
            raise ValueError(f"line {number} has {len(cells)} columns, expected {layout.width}")
        cells += [""] * (layout.width - len(cells))
        values = [parse_number(cells[column]) for column in layout.pixel_columns]
        for column, value in zip(layout.pixel_columns, values, strict=True):
            if value is None or not low <= value <= high:
                fix = ". For another scale, give pixel_range= (--pixel-range)" * (value is not None)
                raise ValueError(
                    f"line {number}, column {column + 1}: "
                    f"{cells[column][:40]!r} is not a pixel value from {low:g} to {high:g}{fix}"
                )
        pixels.append(values)
        if layout.label_column is not None:
            numbers.append(number)
            labels.append(cells[layout.label_column])
    return np.array(pixels, np.float32).reshape(-1, len(layout.pixel_columns)), numbers, labels


def _check_label_is_first(labels: NDArray[Any], pixels: NDArray[Any]) -> None:
    """Without a header, refuse a table whose last column looks more like labels than its first."""
    if labels.dtype.kind == "U":
        return
    last, counts = np.unique(pixels[:100_000, -1], return_counts=True)
    first = np.unique(labels[:100_000])
    if len(last) < 2 or (last % 1).any():
        return
    is_spread = counts.max() < 0.8 * counts.sum()  # a corner pixel is mostly background
    is_numbered = last[0] in (0, 1) and last[-1] - last[0] < len(last) and len(last) < len(pixels)
    is_first_numbered = first[0] in (0, 1) and first[-1] - first[0] < len(first) and len(first) > 1
    is_constant = len(first) == 1 and (first[0] in (0, 255) or is_numbered)
    if (
        is_constant
        or (is_spread and is_numbered and not is_first_numbered)
        or labels.dtype.kind == "f"
    ):
        raise ValueError(f"the labels may be in the last column, and not the first. {WHICH_COLUMN}")

"""Parses one CSV file, as people and spreadsheets save it: its cells, its labels and its pixels."""

import csv
import itertools
import math
import re
import sys
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.conversion import MAX_LABEL, composed
from minidl.data.files import check_size, read_unpacked
from minidl.data.layout import Options, Samples, Shape, words_of

Line = tuple[int, str]  # its number in the file, and its text
Block = tuple[NDArray[Any], list[int], list[str]]  # pixels, and the lines' numbers and labels

CHUNK = 1 << 20  # characters
# Unusual spaces, and the wide digits and commas that an East Asian keyboard types
_LOOKALIKES = re.compile("[\xa0\u2000-\u200a\u202f\u3000\uff01-\uff5e]")

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category", "character"}
OTHER_LABEL_NAMES = {"fine label", "class name", "breed", "species", "annotation", "mask"}
ID_NAMES = {"", "id", "image id", "imageid", "index", "unnamed 0", "file", "filename", "file name"}
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
WORDS_TOO = {"na", "Na", "nan", "Nan"}  # which among names are names

SAMPLE_LINES = 50  # the columns of a table of pixels are inferred from this many
BLOCK_CELLS = 400_000


def read_text(path: Path, limit: int) -> str:
    """The content of a file, gzipped or not."""
    from bs4.dammit import UnicodeDammit

    content = read_unpacked(path, limit)
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    del content  # a large table is not kept twice
    plain = _LOOKALIKES.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text or "")
    return composed(plain)


def lines_of(text: str) -> Iterator[Line]:
    """The lines that hold more than separators. Only a few are in memory at a time."""
    start, number, line_end = 0, 1, re.compile(r"\r\n?|\n|\Z")
    while start < len(text):
        match = line_end.search(text, min(start + CHUNK, len(text)))
        assert match
        lines = text[start : match.end()].splitlines()
        yield from (line for line in enumerate(lines, number) if line[1].strip(' \t,;|"\x1a'))
        start, number = match.end(), number + len(lines)


def split_cells(text: str, separator: str | None) -> list[str]:
    """The cells of a line, without the empty ones at its end."""
    text = text if separator else text.strip()
    row = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))  # pixels stay below 1,000, so a comma is a decimal one
    except ValueError:
        return None


def plain_name(cell: str) -> str:
    return " ".join(words_of(cell))


def choose_label_column(names: list[str], wanted: int | str | None) -> int:
    """The place among `names` of the `wanted` column, or else of the one that must be the label."""
    plain = list(map(plain_name, names))
    if wanted is not None:
        if plain_name(str(wanted)) not in plain:
            raise ValueError(f"there is no column {wanted!r} among {names[:10]}")
        return plain.index(plain_name(str(wanted)))
    for fitting in (LABEL_NAMES, OTHER_LABEL_NAMES, set(plain) - ID_NAMES):
        if len(places := [i for i, name in enumerate(plain) if name in fitting]) == 1:
            return places[0]
    advice = "Choose with label_column= (--label-column)"
    raise ValueError(f"the labels could be any of {names[:10]}. {advice}")


def parse_labels(lines: Sequence[int], cells: Sequence[str]) -> Any:
    """The `cells` of those `lines` as integers, floats or text, or None if none holds a label."""
    counts = Counter(cells)
    if all(text.lower() in MISSING for text in counts):
        return None
    values = {text: None if text.lower() in MISSING else parse_number(text) for text in counts}
    numbers = [(x, counts[text]) for text, x in values.items() if x is not None]
    are_numbers = 2 * sum(count for _, count in numbers) > len(cells)
    are_measured = are_numbers and 2 * sum(count for x, count in numbers if x % 1) > len(cells)
    spellings = Counter(plain_name(text) for text in counts if len(text) > 1)

    for text, value in values.items():
        if text.lower() in MISSING and (are_numbers or text not in WORDS_TOO):
            raise ValueError(f"line {lines[cells.index(text)]} has no label")
        if value is None:  # a one-off among numbers, or "Cat" beside "cat", is a slip
            is_slip = counts[text] == 1 and (are_numbers or spellings[plain_name(text)] > 1)
            is_wrong = is_slip or are_measured or len(text) > 200
            fault = "does not fit the other labels" if is_wrong else None
        elif are_measured:
            fault = None if np.isfinite(value) else "is not finite"
        else:
            is_class = value.is_integer() and 0 <= value <= MAX_LABEL
            fault = None if is_class else f"is not a whole number from 0 to {MAX_LABEL:,}"
        if fault:
            raise ValueError(f"line {lines[cells.index(text)]}: the label {text[:40]!r} {fault}")
    if None in values.values():
        return np.array(cells)
    return np.fromiter(map(values.get, cells), np.float32 if are_measured else np.int64)


@dataclass
class TableForm:
    """What the columns of a table of pixels hold. They count from 0."""

    separator: str | None  # None for runs of spaces
    header: list[str] | None
    width: int
    label_column: int | None
    pixel_columns: list[int]
    one_hot: int = 0  # how many of the last of those hold the label, and no pixels
    is_guess: bool = False  # whether only its place speaks for the label column


def read_pixel_table(path: Path, options: Options) -> Samples:
    """The pixel rows `(N, H * W * C)` and the labels of a CSV file, gzipped or not."""
    lines = lines_of(read_text(path, options.limit))
    try:
        sample = list(itertools.islice(lines, SAMPLE_LINES))
        form, start = _infer_form(sample, options)
        blocks, label_lines, label_cells, size = [], array("I"), list[str](), 0
        rows = itertools.chain(sample[start:], lines)
        for pixels, numbers, cells in _parse(rows, form, options):
            check_size("the table", size := size + pixels.size, options.limit)
            blocks.append(pixels)
            label_lines.extend(numbers)
            label_cells += map(sys.intern, cells)  # each distinct text is kept only once
        if not size:
            raise ValueError("has a header but no rows of pixels")
        pixels = np.concatenate(blocks)
        if form.one_hot:
            return Samples(path, pixels[:, : -form.one_hot], pixels[:, -form.one_hot :])
        labels = parse_labels(label_lines, label_cells)
        if form.is_guess and labels is not None:
            _check_label_is_first(labels, pixels)
        return Samples(path, pixels, labels)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _infer_form(sample: list[Line], options: Options) -> tuple[TableForm, int]:
    """The form, and the position in `sample` of the first row of pixels."""
    texts = [text for _, text in sample]
    typical = max(texts, key=lambda text: len(re.findall(r"\d+", text)), default="")
    separator = next((mark for mark in ";\t|," if typical.count(mark) >= 3), None)
    rows = [split_cells(text, separator) for text in texts]
    widths = Counter(len(row) for row in rows if len(row) >= 4 and _mostly_numbers(row))
    if not widths:
        raise ValueError("expected one image per row, but found no rows of pixels")
    width = max(widths, key=lambda width: (widths[width], width))

    # Above the first row of numbers stand titles and, about as wide as that row, the header.
    start = next(i for i, row in enumerate(rows) if len(row) > 1 and _mostly_numbers(row))
    start += _counts_columns(rows[start])
    header = max(rows[:start], key=len, default=None)
    if header is not None and 2 * len(header) > width:
        start = rows.index(header) + 1
        if len(header) < width:
            line = sample[start - 1][0]
            raise ValueError(f"line {line} names {len(header)} columns, but rows have {width}")
        width = len(header)  # the last column may be empty
    else:
        header = None
    rows, wanted = [row for row in rows[start:] if len(row) == width], options.label_column
    ends_in_text = bool(rows) and all(parse_number(row[-1]) is None for row in rows)
    if wanted is None and header is None and ends_in_text:
        wanted = -1  # a name is no pixel
    label, pixels = _assign_columns(header, width, options.shape, _column_of(wanted, header, width))
    form = TableForm(separator, header, width, label, pixels)
    form.is_guess = header is None and wanted is None and label is not None
    if label is None and len(pixels) != _pixel_count(len(pixels), options.shape):
        form.one_hot = _one_hot_columns([[row[i] for i in pixels] for row in rows], options.shape)
    return form, start


def _column_of(wanted: int | str | None, header: list[str] | None, width: int) -> int | None:
    if isinstance(wanted, str):
        return choose_label_column(header or [], wanted)
    if wanted is not None and not -width <= wanted < width:
        raise ValueError(f"label_column is {wanted}, but the table has {width} columns")
    return None if wanted is None else wanted % width


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(parse_number(cell) is not None for cell in cells) > len(cells)


def _pixel_count(columns: int, shape: Shape | None) -> int:
    return math.prod(shape) if shape else math.isqrt(columns) ** 2


def _one_hot_columns(rows: list[list[str]], shape: Shape | None) -> int:
    """How many columns follow the pixels, if in each row exactly one of them is 1."""
    count = len(rows[0]) - _pixel_count(len(rows[0]), shape) if len(rows) > 2 else 0
    ends = [sorted(parse_number(cell) or 0 for cell in row[len(row) - count :]) for row in rows]
    return count if count > 1 and all(end == [0] * (count - 1) + [1] for end in ends) else 0


def _counts_columns(row: list[str]) -> bool:
    """Whether this is a header of column numbers, such as pandas writes: `label,0,1,2,...`."""
    names = [plain_name(cell) for cell in row if not cell.isdecimal()]
    numbers = [int(cell) for cell in row if cell.isdecimal()]
    first = 1 if numbers[:1] == [1] and (names or len(numbers) > 255) else 0
    in_order = len(numbers) >= 4 and numbers == list(range(first, first + len(numbers)))
    return in_order and all(name in LABEL_NAMES | ID_NAMES for name in names)


def _assign_columns(
    header: list[str] | None, width: int, shape: Shape | None, wanted: int | None
) -> tuple[int | None, list[int]]:
    """The label column and the pixel columns. Row numbers, file names and notes are neither."""
    names = {} if header is None else dict(enumerate(map(plain_name, header)))
    columns = [column for column in range(width) if names.get(column) not in ID_NAMES]
    labels = [column for column in columns if names.get(column) in LABEL_NAMES]
    pixels = [column for column in columns if column not in (*labels, wanted)]
    labels = labels if wanted is None else [wanted]
    if not pixels:
        raise ValueError("the header names no pixel columns")

    # Names such as pixel0, pixel1, ... say which columns are pixels, and in what order.
    patterns = {column: re.sub(r"\d+", "#", names.get(column, "")) for column in pixels}
    [(pattern, count)] = Counter(patterns.values()).most_common(1)
    if "#" in pattern and 2 * count > len(pixels):
        labels = labels or [column for column in pixels if patterns[column] != pattern]
        pixels = [column for column in pixels if patterns[column] == pattern]
        if pattern.count("#") == 1:
            pixels.sort(key=lambda column: int(re.sub(r"\D", "", names[column])))

    if len(labels) > 1:
        candidates = ", ".join(repr(names.get(column, "")) for column in labels[:5])
        raise ValueError(f"the labels could be any of {candidates}. Choose with label_column=")
    if labels:
        return labels[0], pixels
    has_one_more = len(pixels) == _pixel_count(len(pixels), shape) + 1
    return (pixels[0], pixels[1:]) if has_one_more else (None, pixels)


def _parse(lines: Iterator[Line], form: TableForm, options: Options) -> Iterator[Block]:
    """The pixels are uint8 if they are written as whole numbers."""
    bounds = options.pixel_range
    while rows := list(itertools.islice(lines, BLOCK_CELLS // form.width // 4 + 1)):
        if bounds is None:  # the first block tells
            block = _parse_quickly(rows, form, (-1, 1))
            bounds = (-1, 1) if block is not None and block[0].min() < 0 else (0, 255)
        block = _parse_quickly(rows, form, bounds) or _parse_carefully(rows, form, bounds)
        pixels, numbers, labels = block
        low, high = pixels.min(initial=0), pixels.max(initial=0)
        is_whole = low >= 0 and high <= 255 and not (pixels % 1).any()
        has_points = pixels.size and high <= 1 and len(re.findall(r"\d\.0", rows[0][1])) > 1
        yield pixels.astype(np.uint8) if is_whole and not has_points else pixels, numbers, labels


def _parse_quickly(rows: list[Line], form: TableForm, bounds: tuple[float, float]) -> Block | None:
    """NumPy's parser, for rows that are flawless. None if these are not."""
    labels: list[str] = []

    def keep_label(cell: str) -> int:
        labels.append(cell.strip())
        return 0

    numbers, texts = map(list, zip(*rows, strict=True))
    is_whole = not any("." in text or "-" in text for text in texts)
    dtype = np.int32 if is_whole else np.float32  # integers parse faster
    others = set(range(form.width)) - set(form.pixel_columns)
    converters: Any = {i: keep_label if i == form.label_column else len for i in others}
    dialect: dict[str, Any] = {"delimiter": form.separator, "quotechar": '"', "comments": None}
    try:
        table = np.loadtxt(texts, dtype, converters=converters, ndmin=2, **dialect)
    except ValueError:
        return None
    if table.shape != (len(rows), form.width) or any('"' in label for label in labels):
        return None
    pixels = table.take(form.pixel_columns, axis=1)
    is_within = bounds[0] <= pixels.min() <= pixels.max() <= bounds[1]
    return (pixels, numbers, labels) if is_within else None


def _parse_carefully(rows: list[Line], form: TableForm, bounds: tuple[float, float]) -> Block:
    """Cell by cell: this takes decimal commas and ragged ends, and says where a fault is."""
    pixels, numbers, labels, (low, high) = [], [], [], bounds
    for number, text in rows:
        cells = split_cells(text, form.separator)
        if cells == form.header:  # files joined end to end
            continue
        if not max(form.pixel_columns) < len(cells) <= form.width:
            raise ValueError(f"line {number} has {len(cells)} columns, expected {form.width}")
        cells += [""] * (form.width - len(cells))
        values = [parse_number(cells[column]) for column in form.pixel_columns]
        for column, value in zip(form.pixel_columns, values, strict=True):
            if value is None or not low <= value <= high:
                fix = ". For another scale, give pixel_range= (--pixel-range)" * (value is not None)
                raise ValueError(
                    f"line {number}, column {column + 1}: "
                    f"{cells[column][:40]!r} is not a pixel value from {low:g} to {high:g}{fix}"
                )
        pixels.append(values)
        if form.label_column is not None:
            numbers.append(number)
            labels.append(cells[form.label_column])
    return np.array(pixels, np.float32).reshape(-1, len(form.pixel_columns)), numbers, labels


def _check_label_is_first(labels: NDArray[Any], pixels: NDArray[Any]) -> None:
    """Without a header, refuse a table whose last column looks more like labels than its first."""
    if labels.dtype.kind == "U":
        return
    last, counts = np.unique(pixels[:100_000, -1], return_counts=True)
    first = np.unique(labels[:100_000])
    if len(last) < 2 or (last % 1).any():
        return
    is_spread = counts.max() < 0.8 * counts.sum()  # a corner pixel is mostly background
    is_numbered = _counts_up(last) and len(last) < len(pixels)
    is_constant = len(first) == 1 and (first[0] in (0, 255) or is_numbered)
    is_likelier = is_spread and is_numbered and not _counts_up(first)
    if is_constant or is_likelier or labels.dtype.kind == "f":
        raise ValueError(
            "the labels may be in the last column, and not the first. "
            "Say which with label_column=0 or -1 (--label-column), or add a header"
        )


def _counts_up(values: NDArray[Any]) -> bool:
    """Whether these sorted numbers run from 0 or 1 without a gap, as classes do."""
    return bool(len(values) > 1 and values[0] in (0, 1) and values[-1] - values[0] < len(values))

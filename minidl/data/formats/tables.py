"""Reads CSV files that hold one image per row, as people and spreadsheets save them."""

import csv
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl.data.files import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, Inventory, check_size, read_head
from minidl.data.formats import folders
from minidl.data.formats.table_parsing import (
    LABEL_NAMES,
    LabelColumn,
    Layout,
    Line,
    choose_label_column,
    infer_layout,
    is_table_file,
    lines_of,
    parse_number,
    plain_name,
    read_text,
    split_cells,
)
from minidl.data.layout import Options, Part, Reading, one_per_split, split_of, words_of

SPLIT_NAMES = {"split", "set", "subset", "usage", "partition"}
SAMPLE_ROWS = 30


class Table(NamedTuple):
    """The `rows` by their line numbers. The images are named in the column `column`."""

    path: Path
    header: list[str] | None
    rows: dict[int, list[str]]
    column: int


class Names:
    """Finds an image by the end of its path, with or without its suffix."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._paths = inventory, defaultdict(list)
        for path in inventory["image"]:
            for name in {self._plain(path.name), self._plain(path.stem)}:
                self._paths[name].append(path)

    @staticmethod
    def _plain(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    def find(self, cell: str, split: str | None) -> list[Path]:
        """The best matches for a cell of a table of that split."""
        *above, name = PurePosixPath(cell.replace("\\", "/")).parts or [""]

        def fit(path: Path) -> tuple[int, bool, bool]:
            route = self._inventory.route(path)[:-1]
            same = [a == b for a, b in zip(above[::-1], route[::-1], strict=False)]
            return (
                [*same, False].index(False),
                split_of(*route) == (split or "train"),
                name in (path.name, path.stem),
            )

        paths = self._paths.get(self._plain(name), [])
        best = max(map(fit, paths), default=None)
        return [path for path in paths if fit(path) == best]


def naming_images(inventory: Inventory, options: Options) -> list[Table]:
    """The tables in which most rows name an image file."""
    files = [path for path in inventory["text"] if inventory["image"] and is_table_file(path)]
    names = Names(inventory) if files else None
    tables = [_read(path, names, options.limit) for path in files if names]
    return [table for table in tables if table is not None]


def _read(path: Path, names: Names, limit: int) -> Table | None:
    text = read_text(path, limit)
    sample = [line for (_, line), _ in zip(lines_of(text), range(SAMPLE_ROWS), strict=False)]

    def hits(separator: str | None) -> list[tuple[int, str | None, int]]:
        try:
            rows = [row for line in sample if 1 < len(row := split_cells(line, separator)) < 200]
        except csv.Error:
            return []
        columns = Counter(i for row in rows for i, cell in enumerate(row) if names.find(cell, None))
        if not columns:
            return []
        # A column of labels such as 0 and 1 may name the images 0.png and 1.png too.
        column = max(
            columns,
            key=lambda i: (
                len({row[i] for row in rows if row[i:] and names.find(row[i], None)}),
                -i,
            ),
        )
        return [(columns[column], separator, column)]

    found = [hit for separator in (",", ";", "\t", "|", None) for hit in hits(separator)]
    count, separator, column = max(found, key=lambda hit: hit[0], default=(0, None, 0))
    if 3 * count < len(sample) or not count:
        return None
    rows = {number: split_cells(line, separator) for number, line in lines_of(text)}
    start = next(n for n, row in rows.items() if row[column:] and _names_a_file(row[column], names))
    width = len(rows[start])
    header = next(
        (row for n, row in reversed(rows.items()) if n < start and len(row) >= width), None
    )
    return Table(
        path, header, {n: row for n, row in rows.items() if n >= start and row != header}, column
    )


def _names_a_file(cell: str, names: Names) -> bool:
    """Also one that is missing, so that its row is not taken for the header."""
    has_suffix = Path(cell).suffix.lower() in IMAGE_SUFFIXES | FOREIGN_SUFFIXES
    return has_suffix or cell.isdecimal() or bool(names.find(cell, None))


def find_label_table(inventory: Inventory, options: Options) -> Reading | None:
    """Images in any folders, and a table for all of them or for each part."""
    tables = [
        x for x in naming_images(inventory, options) if "submission" not in words_of(x.path.name)
    ]
    if not tables:
        return None
    by_folder = folders.find_parts(inventory, options) or folders.find_classes(inventory, options)
    has_classes = by_folder is not None and by_folder.summary != folders.NO_CLASSES
    try:
        rows, headers = _rows_by_split(inventory, tables, options)
    except ValueError:
        if has_classes and not options.layout:
            return None  # a table of something else, such as boxes
        raise
    doubt = ""
    if has_classes and not options.layout:
        pairs = {
            (path.parent.name, *cells)
            for each in rows.values()
            for path, (*_, cells) in each.items()
        }
        agrees = len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1:] for pair in pairs})
        if agrees or not (
            options.label_column is not None or {*map(plain_name, headers)} <= LABEL_NAMES
        ):
            return None
        doubt = "the folders give other classes"

    files = {split: list(each) for split, each in rows.items()}
    listed = {path for each in files.values() for path in each}
    unlisted = [x for x in inventory["image"] if x not in listed]
    if "test" not in files and (
        test := [x for x in unlisted if split_of(*inventory.route(x)[:-1]) == "test"]
    ):
        files["test"] = test

    def read() -> dict[str, Part]:
        labels = {split: _labels(list(each.values())) for split, each in rows.items()}
        parts = folders.labelled_parts(inventory, options, files, labels)
        names = headers if len(headers) > 1 else None
        return {split: part._replace(class_names=names) for split, part in parts.items()}

    used = [*(table.path for table in tables), *(x for each in files.values() for x in each)]
    return Reading(f"the labels in {tables[0].path.name}", used, read, doubt)


Row = tuple[Path, int, tuple[str, ...]]  # its table, its line, and its label's cells


def _rows_by_split(
    inventory: Inventory, tables: list[Table], options: Options
) -> tuple[dict[str, dict[Path, Row]], list[str]]:
    """Each image's row, and the names of the columns that hold the label."""
    names, headers = Names(inventory), []
    splits: dict[str, dict[Path, Row]] = defaultdict(dict)
    for table in tables:
        columns, split_column = _label_columns(table, options)
        headers = [table.header[i] if table.header else "label" for i in columns]
        for line, row in table.rows.items():
            cells = [*row, *[""] * len(table.header or "..")]
            split = split_of(
                *inventory.route(table.path), "" if split_column is None else cells[split_column]
            )
            paths = names.find(cells[table.column], split)
            if len(paths) != 1:
                fault = f"may be {paths[0]} or {paths[1]}" if paths else "is not among the images"
                raise ValueError(f"{table.path}: line {line}: {cells[table.column]!r} {fault}")
            if table.header and len(row) > len(table.header):
                raise ValueError(f"{table.path}: line {line} has more columns than the header")
            new = table.path, line, tuple(cells[i] for i in columns)
            split = split or split_of(*inventory.route(paths[0])[:-1]) or "train"
            if splits[split].setdefault(paths[0], new)[2] != new[2]:
                raise ValueError(f"{table.path}: line {line} gives {paths[0].name} a second label")
    return splits, headers


def _label_columns(table: Table, options: Options) -> tuple[list[int], int | None]:
    """One column, or several that hold numbers; and the column that names the part."""
    rows = list(table.rows.values())
    header = table.header or [f"column {i + 1}" for i in range(max(map(len, rows)))]
    split_column = next((i for i, x in enumerate(header) if plain_name(x) in SPLIT_NAMES), None)
    others = [i for i in range(len(header)) if i not in (table.column, split_column)]
    wanted = options.label_column
    if isinstance(wanted, int):
        wanted = header[wanted] if -len(header) <= wanted < len(header) else str(wanted)
    try:
        return [others[choose_label_column([header[i] for i in others], wanted)]], split_column
    except ValueError as error:
        others = [i for i in others if header[i]]
        cells = [cell for row in rows for i, cell in enumerate(row) if i in others]
        if wanted is None and len(others) > 1 and None not in map(parse_number, cells):
            return others, split_column
        raise ValueError(f"{table.path}: {error}") from None


def _labels(rows: list[Row]) -> Any:
    if len(rows[0][2]) > 1:
        for path, line, cells in rows:
            if None in map(parse_number, cells):
                raise ValueError(f"{path}: line {line} lacks one of its numbers")
        return np.array([list(map(parse_number, cells)) for *_, cells in rows], np.float32)
    column = LabelColumn()
    column.add([line for _, line, _ in rows], [cells[0] for *_, cells in rows])
    try:
        return column.labels()
    except ValueError as error:
        raise ValueError(f"{rows[0][0]}: {error}") from None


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

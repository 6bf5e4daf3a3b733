"""The layout in which a table names each image file, and gives its label."""

import csv
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from minidl.data.formats import folders
from minidl.data.formats.table_labels import LabelColumn
from minidl.data.formats.table_layout import (
    LABEL_NAMES,
    choose_label_column,
    parse_number,
    plain_name,
    split_cells,
)
from minidl.data.formats.table_text import is_table_file, lines_of, read_text
from minidl.data.inventory import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, Inventory
from minidl.data.reading import Options, Part, Reading, split_of, words_of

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


def find(inventory: Inventory, options: Options) -> Reading | None:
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

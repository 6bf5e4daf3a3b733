"""The two layouts of tables: one that holds the pixels, and one that labels image files."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from minidl.data.conversion import composed
from minidl.data.files import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, read_head
from minidl.data.formats import folders
from minidl.data.formats import table_parsing as parsing
from minidl.data.formats.table_parsing import parse_number, plain_name, split_cells
from minidl.data.image_sets import read_parts
from minidl.data.layout import Candidate, Listing, Options, Parts, part_of, words_of

SUFFIXES = {".csv", ".tsv", ".txt", ".data", ".tra", ".tes", ".train", ".test"}
ROW_OF_NUMBERS = re.compile(rb'(?:[,;|\t ]{1,4}"?-?\d[\d.eE+-]{0,30}"?){4}')
FEWEST_PIXELS = 25  # beside other data, a narrower table is a log
HEAD_BYTES = 1 << 18  # reaches past the header row of a wide table
SAMPLE_ROWS = 30  # these show whether a table names images
PART_COLUMNS = {"split", "set", "subset", "usage", "partition"}

Row = tuple[Path, int, tuple[str, ...]]  # its table, its line, and its label's cells


def find_pixel_tables(listing: Listing, options: Options) -> Candidate | None:
    """A table for each part, among the notes and sample submissions that lie beside them."""
    heads = {x: read_head(x, HEAD_BYTES).replace(b"\0", b"") for x in _table_files(listing)}
    files = [path for path, head in heads.items() if ROW_OF_NUMBERS.search(head)]
    if files and not options.layout:
        of_images = [table.path for table in _label_tables(listing, options)]
        files = [path for path in files if path not in of_images]
    wide_row = rb"(?:\d[^\d\r\n]+){%d}" % FEWEST_PIXELS
    is_narrow = not any(re.search(wide_row, heads[path]) for path in files)
    if not files or (is_narrow and len(listing["image"]) > 1 and not options.layout):
        return None
    files = [path for path in files if listing.part(path)] or files

    def read() -> Parts:
        chosen = listing.one_per_part(files, options.limit)
        return {part: parsing.read_pixel_table(path, options) for part, path in chosen.items()}

    return Candidate("the tables of pixels", files, read, "they may be logs" if is_narrow else "")


def find_label_tables(listing: Listing, options: Options) -> Candidate | None:
    """Images in any folders, and a table for all of them or for each part."""
    tables = _label_tables(listing, options)
    tables = [table for table in tables if "submission" not in words_of(table.path.name)]
    if not tables:
        return None
    by_folder = folders.find_parts(listing, options) or folders.find_classes(listing, options)
    has_classes = by_folder is not None and by_folder.summary != folders.NO_CLASSES
    try:
        rows, headers = _rows_by_part(listing, tables, options)
    except ValueError:
        if has_classes and not options.layout:
            return None  # a table of something else, such as boxes
        raise
    doubt = ""
    if has_classes and not options.layout:
        pairs = {(x.parent.name, row[2]) for each in rows.values() for x, row in each.items()}
        agrees = len(pairs) == len({x for x, _ in pairs}) == len({cells for _, cells in pairs})
        is_named = {*map(plain_name, headers)} <= parsing.LABEL_NAMES
        if agrees or not (is_named or options.label_column is not None):
            return None
        doubt = "the folders give other classes"

    files = {part: list(each) for part, each in rows.items()}
    listed = {path for each in files.values() for path in each}
    unlisted = [path for path in listing["image"] if path not in listed]
    test = [path for path in unlisted if part_of(*listing.folders(path)) == "test"]
    if test and "test" not in files:
        files["test"] = test

    def read() -> Parts:
        labels = {part: _labels(list(each.values())) for part, each in rows.items()}
        parts = read_parts(listing, options, files, labels)
        names = headers if len(headers) > 1 else None
        return {part: samples._replace(class_names=names) for part, samples in parts.items()}

    used = [*(table.path for table in tables), *(x for each in files.values() for x in each)]
    return Candidate(f"the labels in {tables[0].path.name}", used, read, doubt)


class LabelTable(NamedTuple):
    """The `rows` by their line numbers. The images are named in the column `column`."""

    path: Path
    header: list[str] | None
    rows: dict[int, list[str]]
    column: int


class ImageIndex:
    """Finds an image by the end of its path, with or without its suffix."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._paths = listing, defaultdict(list)
        for path in listing["image"]:
            for name in {path.name, path.stem}:
                self._paths[composed(name).casefold()].append(path)

    def find(self, cell: str, part: str | None = None) -> list[Path]:
        """The best matches for a cell of a table of that part."""
        *above, name = PurePosixPath(cell.replace("\\", "/")).parts or [""]

        def fit(path: Path) -> tuple[int, bool, bool]:
            folders = self._listing.folders(path)
            same = [a == b for a, b in zip(above[::-1], folders[::-1], strict=False)]
            is_in_part = part_of(*folders) == (part or "train")
            return [*same, False].index(False), is_in_part, name in (path.name, path.stem)

        paths = self._paths.get(name.casefold(), [])
        best = max(map(fit, paths), default=None)
        return [path for path in paths if fit(path) == best]


def _table_files(listing: Listing) -> list[Path]:
    """The text files that are named like tables."""
    return [path for path in listing["text"] if SUFFIXES & set(map(str.lower, path.suffixes))]


def _label_tables(listing: Listing, options: Options) -> list[LabelTable]:
    """The tables in which most rows name an image file."""
    if not (listing["image"] and (files := _table_files(listing))):
        return []
    index = ImageIndex(listing)
    return [table for path in files if (table := _read(path, index, options.limit))]


def _read(path: Path, index: ImageIndex, limit: int) -> LabelTable | None:
    text = parsing.read_text(path, limit)
    sample = [line for _, line in itertools.islice(parsing.lines_of(text), SAMPLE_ROWS)]

    def best_column(separator: str | None) -> tuple[int, str | None, int]:
        try:
            rows = [row for line in sample if 1 < len(row := split_cells(line, separator)) < 200]
        except csv.Error:
            rows = []
        hits = [(i, cell) for row in rows for i, cell in enumerate(row) if index.find(cell)]
        # A column of labels such as 0 and 1 may name the images 0.png and 1.png too.
        distinct = Counter(i for i, _ in set(hits))
        column = max(sorted(distinct), key=distinct.__getitem__, default=0)
        return sum(i == column for i, _ in hits), separator, column

    count, separator, column = max(map(best_column, [*",;\t|", None]), key=lambda best: best[0])
    if 3 * count < len(sample) or not count:
        return None
    rows = {number: split_cells(line, separator) for number, line in parsing.lines_of(text)}
    start = next(n for n, row in rows.items() if row[column:] and _names_a_file(row[column], index))
    above = [row for n, row in rows.items() if n < start and len(row) >= len(rows[start])]
    header = above[-1] if above else None
    rows = {n: row for n, row in rows.items() if n >= start and row != header}
    return LabelTable(path, header, rows, column)


def _names_a_file(cell: str, index: ImageIndex) -> bool:
    """Also one that is missing, so that its row is not taken for the header."""
    has_suffix = Path(cell).suffix.lower() in IMAGE_SUFFIXES | FOREIGN_SUFFIXES
    return has_suffix or cell.isdecimal() or bool(index.find(cell))


def _rows_by_part(
    listing: Listing, tables: list[LabelTable], options: Options
) -> tuple[dict[str, dict[Path, Row]], list[str]]:
    """Each image's row, and the names of the columns that hold the label."""
    index, headers = ImageIndex(listing), []
    parts: dict[str, dict[Path, Row]] = defaultdict(dict)
    for table in tables:
        columns, part_column = _label_columns(table, options)
        headers = [table.header[i] if table.header else "label" for i in columns]
        for line, row in table.rows.items():
            cells = [*row, *[""] * len(table.header or "..")]
            stated = None if part_column is None else part_of(cells[part_column])
            part = stated or listing.part(table.path)
            paths = index.find(cells[table.column], part)
            if len(paths) != 1:
                fault = f"may be {paths[0]} or {paths[1]}" if paths else "is not among the images"
                raise ValueError(f"{table.path}: line {line}: {cells[table.column]!r} {fault}")
            if table.header and len(row) > len(table.header):
                raise ValueError(f"{table.path}: line {line} has more columns than the header")
            new = table.path, line, tuple(cells[i] for i in columns)
            part = part or part_of(*listing.folders(paths[0])) or "train"
            if parts[part].setdefault(paths[0], new)[2] != new[2]:
                raise ValueError(f"{table.path}: line {line} gives {paths[0].name} a second label")
    return parts, headers


def _label_columns(table: LabelTable, options: Options) -> tuple[list[int], int | None]:
    """One column, or several that hold numbers; and the column that names the part."""
    rows = list(table.rows.values())
    header = table.header or [f"column {i + 1}" for i in range(max(map(len, rows)))]
    part_column = next((i for i, x in enumerate(header) if plain_name(x) in PART_COLUMNS), None)
    others = [i for i in range(len(header)) if i not in (table.column, part_column)]
    wanted = options.label_column
    if isinstance(wanted, int):
        wanted = header[wanted] if -len(header) <= wanted < len(header) else str(wanted)
    try:
        place = parsing.choose_label_column([header[i] for i in others], wanted)
        return [others[place]], part_column
    except ValueError as error:
        others = [i for i in others if header[i]]
        cells = [cell for row in rows for i, cell in enumerate(row) if i in others]
        if wanted is None and len(others) > 1 and None not in map(parse_number, cells):
            return others, part_column
        raise ValueError(f"{table.path}: {error}") from None


def _labels(rows: list[Row]) -> Any:
    if len(rows[0][2]) > 1:
        for path, line, cells in rows:
            if None in map(parse_number, cells):
                raise ValueError(f"{path}: line {line} lacks one of its numbers")
        return np.array([list(map(parse_number, cells)) for *_, cells in rows], np.float32)
    column = parsing.LabelColumn()
    column.add([line for _, line, _ in rows], [cells[0] for *_, cells in rows])
    try:
        return column.labels()
    except ValueError as error:
        raise ValueError(f"{rows[0][0]}: {error}") from None

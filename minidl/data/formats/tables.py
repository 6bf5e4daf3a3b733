"""The layouts of tables: those that hold the pixels, and those that label image files."""

import csv
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from minidl.data.conversion import composed
from minidl.data.files import FOREIGN_SUFFIXES, IMAGE_SUFFIXES
from minidl.data.formats import annotations, folders
from minidl.data.formats import table_parsing as parsing
from minidl.data.formats.table_parsing import parse_number, plain_name, split_cells
from minidl.data.image_sets import read_parts
from minidl.data.layout import Candidate, Classes, Listing, Options, Parts, part_of, words_of

SUFFIXES = {".csv", ".tsv", ".txt", ".data", ".tra", ".tes", ".train", ".test"}
FEWEST_PIXELS = 25  # beside other data, a narrower table is a log
SAMPLE_ROWS = 30  # these show whether a table names images
PART_COLUMNS = {"split", "set", "subset", "usage", "partition"}
PREDICTION_WORDS = {"prediction", "predictions", "predicted", "pred", "preds"}
TRUTH_WORDS = {"label", "labels", "truth", "gt", "solution", "answers", "annotations"}

Row = tuple[Path, int, tuple[str, ...]]  # its table, its line, and its label's cells


def find_pixel_tables(listing: Listing, options: Options) -> Candidate | None:
    """A table for each part, among the notes and logs that lie beside them."""
    heads = {x: annotations.head_of(x) for x in _table_files(listing)}
    files = [path for path, head in heads.items() if re.search(annotations.ROW_OF_NUMBERS, head)]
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


def find_tables_of_parts(listing: Listing, options: Options) -> Candidate | None:
    """`train/cat/1.jpg`, and a table such as `val/labels.txt` for a part without class folders."""
    by_folder = folders.find_parts(listing, options)
    parts, used = dict(by_folder.classes if by_folder else {}), []
    known = set(parts.get("train", {}).values())
    lacking = [part for part, classes in parts.items() if None in classes.values()]
    for table in _true_tables(listing, options)[0] if lacking and len(known) > 1 else []:
        hits = Counter(i for row in table.rows.values() for i, x in enumerate(row) if x in known)
        columns = [i for i, n in hits.items() if 2 * n > len(table.rows) and i != table.column]
        if columns and (part := listing.part(table.path)) in lacking:
            chosen = options if columns[1:] else replace(options, label_column=columns[0])
            rows = _rows_by_part(listing, [table], chosen)[0].values()
            parts[part] = {path: row[2][0] for each in rows for path, row in each.items()}
            lacking.remove(part)
            used.append(table.path)
    if not (by_folder and used):
        return None
    found = folders.candidate(listing, options, parts, by_folder.doubt)
    origin = f"{found.labels_from} and {listing.names(used)}"
    return found._replace(files=[*found.files, *used], labels_from=origin)


def find_label_tables(listing: Listing, options: Options) -> Candidate | None:
    """Images in any folders, and a table for all of them or for each part."""
    has_classes = not options.layout and folders.give_classes(listing, options)
    try:
        tables, lists = _true_tables(listing, options)
        rows, headers = _rows_by_part(listing, tables, options)
    except ValueError:
        if has_classes:
            return None  # a table of something else
        annotations.refuse_boxes(listing, options)
        raise
    cells = {path: row[2] for each in rows.values() for path, row in each.items()}
    is_named = {*map(plain_name, headers)} <= parsing.LABEL_NAMES
    is_rival = is_named or options.label_column is not None
    is_rival &= not _agree([path.parent.name for path in cells], list(cells.values()))
    if not tables or (has_classes and not is_rival):
        return None

    files = {part: list(each) for part, each in rows.items()}
    unlisted = [path for path in listing["image"] if path not in cells]
    test = [path for path in unlisted if part_of(*listing.folders(path)) == "test"]
    if test and "test" not in files:
        files["test"] = test

    def read() -> Parts:
        labels = {part: _labels(list(each.values())) for part, each in rows.items()}
        parts = read_parts(listing, options, files, labels)
        names = headers if len(headers) > 1 else None
        return {part: samples._replace(class_names=names) for part, samples in parts.items()}

    paths = [table.path for table in tables]
    used, origin = [*paths, *lists, *cells, *files.get("test", [])], listing.names(paths)
    doubt = "the folders give other classes" if has_classes else ""
    return Candidate(f"the labels in {origin}", used, read, doubt, origin)


def unexplained(listing: Listing, options: Options, classes: Classes) -> set[Path]:
    """The tables and lists of images that say more than the images' `classes` do."""
    files, index = set(annotations.lists(listing)), ImageIndex(listing)
    try:
        tables = _label_tables(listing, options)
    except (ValueError, csv.Error):  # a damaged table must not stop a layout that does without it
        return files
    for table in tables:
        rows = [row for row in table.rows.values() if row[table.column :]]
        names = [classes.get([*index.find(row[table.column]), table.path][0]) for row in rows]
        columns = [[""] * len(rows), *zip(*rows, strict=False)]  # the first fits a single class
        is_known = any(names) and any(_agree(names, column) for column in columns)
        (files.discard if is_known else files.add)(table.path)
    return files


def _agree(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two labellings make the same groups."""
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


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
    """The text files that are named like tables, but for YOLO's boxes and sample submissions."""
    files = [path for path in listing["text"] if SUFFIXES & set(map(str.lower, path.suffixes))]
    per_image = {path for path in annotations.sidecars(listing) if path.suffix == ".txt"}
    return [x for x in files if x not in per_image and "submission" not in words_of(x.name)]


def _label_tables(listing: Listing, options: Options) -> list[LabelTable]:
    """The tables in which most rows name an image file."""
    index, files = ImageIndex(listing), _table_files(listing) if listing["image"] else []
    tables = [_read(path, index, options.limit) for path in files]
    tables += [_read_jsonl(x, options) for x in listing["text"] if x.name == "metadata.jsonl"]
    return [table for table in tables if table]


def _true_tables(listing: Listing, options: Options) -> tuple[list[LabelTable], list[Path]]:
    """The tables of true labels, and the tables that list the test images without labels."""
    tables = _label_tables(listing, options)
    for train in [x for x in tables if x.header and listing.part(x.path) == "train"][:1]:
        # A test table often has the columns of the training table, except for the label.
        labels = _label_columns(train, options)[0]
        others = {name for i, name in enumerate(train.header or []) if i not in labels}
        tables = [table for table in tables if not (table.header and set(table.header) <= others)]
    lists = sorted({*annotations.lists(listing)} - {table.path for table in tables})
    lists = [x for x in lists if x.suffix in (".csv", ".tsv") and listing.part(x) == "test"]
    for table in list(tables):
        words = set(words_of(table.path.name))
        is_true = words & TRUTH_WORDS and not words & PREDICTION_WORDS
        if lists and listing.part(table.path) == "test" and not is_true:
            raise ValueError(
                f"{lists[0]} lists test images without labels, so those in {table.path} may be "
                'predictions. Move that file away or, if they are true, call it "test_labels"'
            )
        if words & PREDICTION_WORDS and not options.layout:
            tables.remove(table)
    return tables, lists


def _read_jsonl(path: Path, options: Options) -> LabelTable | None:
    """Hugging Face's `metadata.jsonl`, if it has labels, and not only captions or boxes."""
    records = {}
    for line, text in parsing.lines_of(parsing.read_text(path, options.limit)):
        try:
            items = json.loads(text).items()
        except (ValueError, AttributeError):
            raise ValueError(f"{path}: line {line} is not one JSON object") from None
        records[line] = {k: str(x).strip() for k, x in items if isinstance(x, str | int | float)}
    header = list({key: None for record in records.values() for key in record})
    is_named = {*map(plain_name, header)} & (parsing.LABEL_NAMES | parsing.OTHER_LABEL_NAMES)
    if "file_name" not in header or not (is_named or options.label_column is not None):
        return None
    rows = {line: [record.get(key, "") for key in header] for line, record in records.items()}
    return LabelTable(path, header, rows, header.index("file_name"))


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
    index, headers, has_train = ImageIndex(listing), [], False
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
            has_train |= part == "train"
            part = part or part_of(*listing.folders(paths[0])) or ""
            if (old := parts[part].setdefault(paths[0], new))[2] != new[2]:
                fault = f"gives {paths[0].name} a second label, after {old[0].name}, line {old[1]}"
                raise ValueError(f"{table.path}: line {line} {fault}")
    # Beside rows that are said to be for training, those of an unknown part are left out.
    if (unknown := parts.pop("", None)) and not has_train:
        parts["train"] |= unknown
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
    try:
        return parsing.parse_labels([line for _, line, _ in rows], [cells[0] for *_, cells in rows])
    except ValueError as error:
        raise ValueError(f"{rows[0][0]}: {error}") from None

"""Reads image sets in Parquet files, as Hugging Face publishes them. Needs pyarrow."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from minidl._support.extras import require
from minidl.data.files import check_size
from minidl.data.formats.masks import read_masks
from minidl.data.formats.table_parsing import choose_label_column
from minidl.data.image_sets import read_images
from minidl.data.images import Blob
from minidl.data.layout import Candidate, Listing, Options, Parts, Samples, grouped


def find(listing: Listing, options: Options) -> Candidate | None:
    """Shards such as `train-00000-of-00002.parquet`, with a column of encoded images."""
    files = listing["parquet"]

    def read() -> Parts:
        shards = grouped(files, lambda path: listing.part(path) or "train")
        blobs, labels, names = {}, {}, {}
        for part, paths in shards.items():
            listing.check_one_set(paths, lambda path: path.parent)
            table = _read_shards(paths, options.limit)
            blobs[part] = _blobs(paths[0], table, _image_columns(table)[0])
            labels[part], names[part] = _labels(paths[0], table, options)
        images = read_images(listing.root, blobs, options)
        masks = {part: each for part, each in labels.items() if isinstance(each, list)}
        labels |= read_masks(masks, blobs, options)
        return {
            part: Samples(shards[part][0], images[part], labels[part], names[part], [*map(str, x)])
            for part, x in blobs.items()
        }

    doubt = "it may be a table about the image files" if listing["image"] else ""
    return Candidate("the Parquet files", files, read, doubt) if files else None


def _read_shards(paths: list[Path], limit: int) -> Any:
    arrow = require("pyarrow", "parquet", "Reading Parquet files")
    parquet, tables, size = require("pyarrow.parquet", "parquet", "Reading Parquet files"), [], 0
    for path in paths:
        try:
            with parquet.ParquetFile(path) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                check_size(path, size := size + sum(x.total_byte_size for x in groups), limit)
                tables.append(file.read())
            table = arrow.concat_tables(tables)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(f"{path}: the Parquet file is damaged ({error})") from error
    if not _image_columns(table):
        raise ValueError(f"{paths[0]}: none of the columns {table.column_names} holds images")
    return table


def _image_columns(table: Any) -> list[str]:
    """The inputs' first."""
    names = [field.name for field in table.schema if "binary" in str(field.type)]
    return sorted(names, key=lambda name: name not in ("image", "img", "pixel_values"))


def _blobs(origin: Path, table: Any, column: str) -> list[Blob]:
    blobs = []
    for row, cell in enumerate(table[column].to_pylist(), start=1):
        cell = cell if isinstance(cell, dict) else {"bytes": cell}
        if not cell.get("bytes"):
            raise ValueError(f"{origin}: row {row} of the column {column!r} holds no image")
        blobs.append(Blob(cell.get("path") or f"{origin.name}, row {row}", cell["bytes"]))
    return blobs


def _labels(origin: Path, table: Any, options: Options) -> tuple[Any, list[str] | None]:
    """An array, or a list of masks, or None; and the classes' names if the file has them."""
    image, *other_images = _image_columns(table)
    others = [name for name in table.column_names if name != image]
    if not others:
        return None, None
    try:
        column = others[choose_label_column(others, options.label_column)]
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
    if column in other_images:
        return _blobs(origin, table, column), None
    values = table[column].to_pylist()
    if all(value in (None, -1) for value in values):  # how a test part hides its labels
        return None, None
    if None in values:
        raise ValueError(f"{origin}: row {values.index(None) + 1} has no label")

    description = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    feature = description.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    names = feature.get("names")
    if names and isinstance(values[0], list):  # each image lists its classes
        return np.array([np.isin(range(len(names)), row) for row in values], np.float32), names
    if len(set(map(np.shape, values))) > 1:
        raise ValueError(f"{origin}: the rows of the column {column!r} differ in length")
    return np.array(values), names

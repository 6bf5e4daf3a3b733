"""Reads image sets in Parquet files, as Hugging Face publishes them. Needs pyarrow."""

import json
import re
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

SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})")
Rows = list[tuple[Path, int]]  # the shard that each row of a part is in, and its number there


def find(listing: Listing, options: Options) -> Candidate | None:
    """Shards such as `train-00000-of-00002.parquet`, with a column of encoded images."""
    shards = grouped(listing["parquet"], listing.part)
    if None in shards and "train" not in shards:  # the training part may go by any name
        shards["train"] = shards.pop(None)
    left_out = shards.pop(None, [])

    def read() -> Parts:
        if left_out:
            options.warnings.append(f"left out, as of an unknown part: {listing.names(left_out)}")
        parts = {part: _read_part(listing, paths, options) for part, paths in shards.items()}
        blobs = {part: samples.images for part, samples in parts.items()}
        images = read_images(listing.root, blobs, options)
        masks = {part: x.labels for part, x in parts.items() if isinstance(x.labels, list)}
        labels = {part: x.labels for part, x in parts.items()} | read_masks(masks, blobs, options)
        return {k: x._replace(images=images[k], labels=labels[k]) for k, x in parts.items()}

    files = [path for path in listing["parquet"] if path not in left_out]
    origin = listing.names(files)
    doubt = "it may be a table about the image files" if listing["image"] else ""
    return Candidate("the Parquet files", files, read, doubt, origin) if files else None


def _read_part(listing: Listing, paths: list[Path], options: Options) -> Samples:
    """The samples in some shards, with their images and masks still encoded."""
    series = {path: match.groups() for path in paths if (match := SHARD.match(path.name))}
    listing.check_one_set(paths, lambda path: (path.parent, series.get(path)))
    if series and len(paths) < (count := int(series[paths[0]][1])):
        options.warnings.append(f"only {len(paths)} of {count} shards: {listing.names(paths)}")

    arrow = require("pyarrow", "parquet", "Reading Parquet files")
    parquet, tables, size = require("pyarrow.parquet", "parquet", "Reading Parquet files"), [], 0
    for path in paths:
        try:
            with parquet.ParquetFile(path) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                size += sum(group.total_byte_size for group in groups)
                check_size(path, size, options.limit)
                tables.append(file.read())
            table = arrow.concat_tables(tables)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(f"{path}: the Parquet file is damaged ({error})") from error
    if not _image_columns(table):
        raise ValueError(f"{paths[0]}: none of the columns {table.column_names} holds images")
    rows = [(path, i + 1) for path, x in zip(paths, tables, strict=True) for i in range(len(x))]
    blobs = _blobs(rows, table, _image_columns(table)[0])
    return Samples(paths[0], blobs, *_labels(paths[0], rows, table, options), [*map(str, blobs)])


def _image_columns(table: Any) -> list[str]:
    """The inputs' first."""
    names = [field.name for field in table.schema if "binary" in str(field.type)]
    return sorted(names, key=lambda name: name not in ("image", "img", "pixel_values"))


def _blobs(rows: Rows, table: Any, column: str) -> list[Blob]:
    blobs = []
    for (path, row), cell in zip(rows, table[column].to_pylist(), strict=True):
        cell = cell if isinstance(cell, dict) else {"bytes": cell}
        if not (cell.get("bytes") and isinstance(cell["bytes"], bytes)):
            fault = "a list of images, and not one" if cell.get("bytes") else "no image"
            raise ValueError(f"{path}: row {row} of the column {column!r} holds {fault}")
        blobs.append(Blob(cell.get("path") or f"{path.name}, row {row}", cell["bytes"]))
    return blobs


def _labels(origin: Path, rows: Rows, table: Any, options: Options) -> tuple[Any, list[str] | None]:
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
        return _blobs(rows, table, column), None
    values = table[column].to_pylist()
    if all(value in (None, -1) for value in values):  # how a test part hides its labels
        return None, None
    for (path, row), value in zip(rows, values, strict=True):
        if value is None or isinstance(value, dict) or (value == -1 and isinstance(value, int)):
            raise ValueError(f"{path}: row {row} has no label, but {value!s:.80} in {column!r}")

    description = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    feature = description.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    names = feature.get("names")
    if names and isinstance(values[0], list):  # each image lists its classes
        return np.array([np.isin(range(len(names)), row) for row in values], np.float32), names
    if len(set(map(np.shape, values))) > 1:
        raise ValueError(f"{origin}: the rows of the column {column!r} differ in length")
    return np.array(values), names

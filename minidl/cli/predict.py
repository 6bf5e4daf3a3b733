"""Name the class of images, with the model's confidence.

Give image files or folders of them; or one file of many images, such as a CSV of pixels, for a CSV
of predictions with a row for each of its images.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minidl import data
from minidl._support.files import as_csv, atomic_write, printable
from minidl.cli import options
from minidl.data.files import files_under, kind_of
from minidl.data.sources import read
from minidl.training import Run

DATA_KINDS = "text", "idx", "npz", "npy", "cifar", "parquet"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="IMAGE", help="images, folders, or one data file")
    add("--out", type=Path, metavar="FILE", help="write the predictions to this new CSV file")
    add("--kaggle", action="store_true", help="leave the Confidence column out of the CSV")
    options.add_reading(parser, with_size=False)
    options.add_backend(parser)
    add("--json", action="store_true", help="print the result as one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.out and args.out.exists():
        raise FileExistsError(f"{args.out} already exists. Remove it, or choose another --out")
    backend = options.choose_backend(args)
    trained, first = options.open_run(args), args.inputs[0]
    is_table = len(args.inputs) == 1 and first.is_file() and kind_of(first) in DATA_KINDS
    names, dataset = _read_table(trained, args) if is_table else _read_images(trained, args.inputs)

    classes, confidences = [], []
    for probabilities in trained._probability_blocks(dataset):
        classes += [trained.class_names[best] for best in probabilities.argmax(axis=1)]
        confidences += probabilities.max(axis=1).tolist()
    rows = list(zip(names, classes, confidences, strict=True))
    print(
        printable(f"model {trained.model_name} of {args.folder}, backend {backend}"),
        file=sys.stderr,
    )
    if args.out:
        with atomic_write(args.out) as file:
            file.write(_as_csv(rows, args.kaggle).encode())
        print(f"Wrote {len(rows):,} predictions to {printable(str(args.out))}", file=sys.stderr)
    if args.json:
        entries = [dict(zip(("image", "class", "confidence"), row, strict=True)) for row in rows]
        print(json.dumps({"predictions": entries, "backend": backend}))
    elif not args.out and is_table:
        print(_as_csv(rows, args.kaggle), end="")
    elif not args.out:
        print("\n".join(f"{name}: {label} ({confidence:.1%})" for name, label, confidence in rows))


def _read_table(trained: Run, args: argparse.Namespace) -> tuple[list[str], data.Dataset]:
    source = read(args.inputs[0], trained._options(options.reading_options(args)))
    dataset = source.test or source.train
    return [str(row) for row in range(1, len(dataset) + 1)], dataset


def _read_images(trained: Run, paths: Sequence[Path]) -> tuple[list[str], data.Dataset]:
    files = []
    for path in paths:
        found = (
            [f for f in files_under(path) if kind_of(f) in ("image", "foreign")]
            if path.is_dir()
            else [path]
        )
        if not found:
            raise ValueError(f"{path}: the folder holds no images")
        files += found
    return [printable(str(file)) for file in files], data.Dataset(
        np.stack([trained.read_image(f) for f in files])
    )


def _as_csv(rows: Sequence[tuple[str, str, float]], is_for_kaggle: bool) -> str:
    table = [["ImageId", "Label", "Confidence"]]
    table += [[name, label, f"{confidence:.4f}"] for name, label, confidence in rows]
    return as_csv(row[:2] if is_for_kaggle else row for row in table)

"""Name the class of images, with the model's confidence.

Give image files or folders of them; or one file of many images, such as a CSV of pixels, for a CSV
of predictions with a row for each of its images.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from minidl import data
from minidl._support.files import as_csv, atomic_write, printable
from minidl.cli import options
from minidl.data.files import files_under, kind_of
from minidl.data.sources import read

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
    backend = options.choose_backend(args.backend)
    trained, first = options.open_run(args.folder, args.model), args.inputs[0]
    is_table = len(args.inputs) == 1 and first.is_file() and kind_of(first) in DATA_KINDS
    if is_table:
        source = read(first, trained._options(options.reading_options(args)))
        dataset = source.test or source.train
        names = [str(row) for row in range(1, len(dataset) + 1)]
    else:
        files = [file for path in args.inputs for file in _images_at(path)]
        dataset = data.Dataset(np.stack([trained.read_image(file) for file in files]))
        names = [printable(str(file)) for file in files]

    classes, confidences = [], []
    for probabilities in trained._probability_blocks(dataset):
        classes += [trained.class_names[best] for best in probabilities.argmax(axis=1)]
        confidences += probabilities.max(axis=1).tolist()
    rows = list(zip(names, classes, confidences, strict=True))
    heading = f"model {trained.model_name} of {args.folder}, backend {backend}"
    print(printable(heading), file=sys.stderr)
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


def _images_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    images = [file for file in files_under(path) if kind_of(file) in ("image", "foreign")]
    if not images:
        raise ValueError(f"{path}: the folder holds no images")
    return images


def _as_csv(rows: list[tuple[str, str, float]], is_for_kaggle: bool) -> str:
    table = [["ImageId", "Label", "Confidence"]]
    table += [[name, label, f"{confidence:.4f}"] for name, label, confidence in rows]
    return as_csv(row[:2] if is_for_kaggle else row for row in table)

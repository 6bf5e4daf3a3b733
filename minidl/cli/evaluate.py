"""Score a trained model: its accuracy, figures for each class, and plots."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from minidl import data
from minidl._support.extras import MissingExtraError
from minidl._support.files import printable
from minidl.cli import options
from minidl.data.layout import first_few
from minidl.data.sources import read
from minidl.explain import plots
from minidl.explain.scorecard import Scorecard
from minidl.training import Run
from minidl.training.recipe import warn_of_unpredicted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    add = parser.add_argument
    add(
        "--data",
        metavar="SOURCE",
        help="other labelled data: its test part, or else all (default: what the run held out)",
    )
    add("--out", type=Path, metavar="DIR", help="for the plots (default: the run's)")
    options.add_reading(parser, with_size=False)
    options.add_backend(parser)
    add("--json", action="store_true", help="print the result as one JSON object")


def run(args: argparse.Namespace) -> None:
    backend = options.choose_backend(args.backend)
    trained = options.open_run(args.folder, args.model)
    dataset, part = _other_data(trained, args) if args.data else _own_data(trained)
    labels = _labels(trained, dataset)
    card = Scorecard(labels, trained._probability_blocks(dataset), trained.class_names)
    warn_of_unpredicted(card.labels, card.predictions, card.class_names, trained._settings)

    source, mistakes = args.data or trained.data, _mistakes(card, dataset)
    if args.json:
        result = {"accuracy": card.accuracy, "samples": len(dataset), "data": source, "part": part}
        result |= {"backend": backend, "classes": card.per_class(), "mistakes": mistakes}
        print(json.dumps(result))
    else:
        print(
            f"{part} accuracy {card.accuracy:.2%} on {len(dataset):,} images of "
            f"{printable(source)}, on the {backend} backend\n\n{card}"
        )
        if dataset.files and mistakes:
            print("\nThe worst mistakes:")
            for mistake in mistakes[:5]:
                print("  {image}: {class}, taken for {predicted}".format_map(mistake))

    out = args.out or args.folder
    try:
        plots.learning_curves(trained.history, trained.held_out_name, out / "curves.png")
        plots.confusion_matrix(card, out / "confusion.png")
        plots.worst_mistakes(card, dataset.images, out / "mistakes.png", dataset.files)
        note = printable(f"Drew curves.png, confusion.png and mistakes.png in {out}")
    except MissingExtraError as error:
        note = f"No plots were drawn. {error}"
    print(note, file=sys.stderr)


def _mistakes(card: Scorecard, dataset: data.Dataset) -> list[dict[str, str]]:
    """The worst, each named by its file, or else by its row from 1."""
    return [
        {
            "image": printable(dataset.files[row]) if dataset.files else str(row + 1),
            "class": card.class_names[card.labels[row]],
            "predicted": card.class_names[card.predictions[row]],
        }
        for row in card.worst_mistakes(24)
    ]


def _own_data(trained: Run) -> tuple[data.Dataset, str]:
    job = trained._job()
    return (job.test, "test") if job.test else (job.held_out, job.held_out_name)


def _other_data(trained: Run, args: argparse.Namespace) -> tuple[data.Dataset, str]:
    source = read(args.data, trained._options(options.reading_options(args)))
    print(source, file=sys.stderr)
    first, test = source.train, source.test
    if test is not None and test.labels is not None:
        return test, next(name for name, part in source.parts.items() if part is test)
    return first, "overall" if test is None else "training"


def _labels(trained: Run, dataset: data.Dataset) -> np.ndarray:
    """The labels in the run's numbering. Other data may lack a class, and so number differently."""
    if dataset.labels is None or dataset.labels.dtype.kind != "i" or dataset.labels.ndim > 1:
        raise ValueError("the data has no class labels to score. Use `minidl predict` for it")
    found, positions = np.unique(dataset.labels, return_inverse=True)
    numbers = {name: number for number, name in enumerate(trained.class_names)}
    is_numbered = all(name == str(number) for name, number in numbers.items())
    if dataset.class_names is None or (is_numbered and not set(dataset.class_names) & set(numbers)):
        names = [str(label) for label in found]  # one side has only numbers, so go by those
        if not (found[-1] >= len(numbers) and set(names) <= set(numbers)):  # which may be names
            numbers = {str(number): number for number in numbers.values()}
    else:
        names = [printable(dataset.class_names[label]) for label in found]
    if unknown := [name for name in names if name not in numbers]:
        raise ValueError(
            f"the data has the class {unknown[0]!r}, but the model knows only "
            f"{first_few(trained.class_names, 20)}"
        )
    return np.array([numbers[name] for name in names])[positions]

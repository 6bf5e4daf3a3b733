"""Train a built-in model on a data set, and save it.

Progress goes to standard error, and the result to standard output.
"""

import argparse
import dataclasses
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from minidl.cli import options
from minidl.models import MODELS
from minidl.training import runs
from minidl.training.loop import CHECKPOINT_FILE

RUNS = Path("runs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=list(MODELS), help="the network (default: small)")
    add("--data", metavar="SOURCE", help="sample (the default), mnist, fashion, kmnist, or a path")
    add("--epochs", type=options.count, metavar="N", help=_defaults("epochs"))
    add("--batch-size", type=options.count, metavar="N", help=_defaults("batch_size"))
    add("--lr", type=options.positive_number, metavar="X", help="peak rate; " + _defaults("lr"))
    add("--seed", type=options.whole_number, metavar="N", help="default: 0")
    add(
        "--validation",
        type=options.positive_number,
        metavar="SHARE",
        help="hold out this share of the training data, and leave the test part unseen",
    )
    options.add_shape(parser)
    options.add_backend(parser)
    add("--out", type=Path, metavar="DIR", help="default: a new numbered folder under runs/")
    add("--resume", action="store_true", help="go on with the run in --out, or the newest in runs/")
    add("--json", action="store_true", help="print the result as one JSON object")


def _defaults(name: str) -> str:
    values = [f"{getattr(recipe, name)} for {model}" for model, recipe in MODELS.items()]
    return f"default: {', '.join(values)}"


def run(args: argparse.Namespace) -> None:
    backend = options.choose_backend(args)
    out = args.out or (_newest_run() if args.resume else None)
    settings = _settings(args, out)
    train, held_out, part = settings.load_data()
    out = out or _new_folder()

    def report(epoch: dict[str, Any]) -> None:
        _say(
            f"epoch {epoch['epoch']}/{settings.epochs}: loss {epoch['loss']:.4f}, accuracy "
            f"{epoch['accuracy']:.2%}, {part} accuracy {epoch['validation_accuracy']:.2%}, "
            f"{len(train) / epoch['seconds']:,.0f} images/s"
        )

    trainer = runs.make_trainer(settings, train, held_out, part, out, report)
    _say(
        f"model {settings.model}, data {settings.data} ({len(train):,} training and "
        f"{len(held_out):,} {part} images), backend {backend}"
    )
    history = trainer.run(args.resume)

    accuracy, seconds = history[-1]["validation_accuracy"], sum(e["seconds"] for e in history)
    if not args.json:
        print(
            f"{part} accuracy {accuracy:.2%} on {len(held_out):,} images of {settings.data}, after "
            f"{seconds:.1f} s of training on the {backend} backend. Saved in {out}"
        )
        return
    result = {"test_accuracy": None, "test_samples": 0}
    result |= {f"{part}_accuracy": accuracy, f"{part}_samples": len(held_out)}
    details = {"train_samples": len(train), "train_seconds": seconds, "backend": backend}
    print(json.dumps({**result, **details, **dataclasses.asdict(settings), "out": str(out)}))


def _settings(args: argparse.Namespace, out: Path | None) -> runs.Settings:
    """The flags that were given, over the resumed run's settings or else the model's recipe."""
    names = [field.name for field in dataclasses.fields(runs.Settings)]
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if out is not None and (out / CHECKPOINT_FILE).exists():
        if not args.resume:
            raise FileExistsError(
                f"{out} already holds a run. Add --resume to go on, or choose a new --out"
            )
        return dataclasses.replace(runs.saved_settings(runs.read_checkpoint(out)), **given)
    if args.resume:
        _say(f"{out or RUNS} has no checkpoint yet, so training starts from the beginning")
    recipe = MODELS[args.model or "small"]
    defaults = runs.Settings("small", "sample", recipe.epochs, recipe.batch_size, recipe.lr, seed=0)
    return dataclasses.replace(defaults, **given)


def _numbered_runs() -> list[Path]:
    folders = [folder for folder in RUNS.glob("*") if folder.name.isdecimal()]
    return sorted(folders, key=lambda folder: int(folder.name))


def _newest_run() -> Path | None:
    return next(reversed(_numbered_runs()), None)


def _new_folder() -> Path:
    newest = _newest_run()
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(int(newest.name) + 1 if newest else 1):
        try:
            (RUNS / str(number)).mkdir()
            break
        except FileExistsError:  # another process took this number just now
            continue
    return RUNS / str(number)


def _say(message: str) -> None:
    print(message, file=sys.stderr)

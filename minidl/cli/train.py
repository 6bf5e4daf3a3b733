"""Train a built-in model on a data set, and save it.

Progress goes to standard error, and the result to standard output.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import minidl
from minidl.cli import options
from minidl.models import MODELS
from minidl.training import distributed, runs
from minidl.training.checkpoint import Checkpoint
from minidl.training.folder import CHECKPOINT_FILE, starting_point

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
        metavar="FRACTION",
        help="hold out this fraction of the training data, and leave the test part unseen",
    )
    options.add_shape(parser)
    options.add_backend(parser)
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="plan the whole network (the default), or run it op by op",
    )
    add("--out", type=Path, metavar="DIR", help="default: a new numbered folder under runs/")
    add("--resume", action="store_true", help="go on with the run in --out, or the newest in runs/")
    add("--distributed", action="store_true", help="share the work among the ranks of mpiexec")
    add("--json", action="store_true", help="print the result as one JSON object")


def _defaults(name: str) -> str:
    values = [f"{getattr(recipe, name)} for {model}" for model, recipe in MODELS.items()]
    return f"default: {', '.join(values)}"


def run(args: argparse.Namespace) -> None:
    connection = (
        distributed.connect() if args.distributed else contextlib.nullcontext(distributed.ALONE)
    )
    # Training reports a NaN itself, and more clearly than NumPy's warnings do.
    with connection as world, np.errstate(all="ignore"):
        _train(args, world)


def _train(args: argparse.Namespace, world: distributed.World) -> None:
    def say(message: str) -> None:
        world.print(message, file=sys.stderr)

    def report(epoch: dict[str, Any]) -> None:
        say(
            f"epoch {epoch['epoch']}/{settings.epochs}: loss {epoch['loss']:.4f}, accuracy "
            f"{epoch['accuracy']:.2%}, {part} accuracy {epoch['validation_accuracy']:.2%}, "
            f"{len(train) / epoch['seconds']:,.0f} images/s"
        )

    out, checkpoint = world.on_leader(_find_run, args)
    settings = _settings(args, checkpoint)
    backend = _choose_backend(args, checkpoint)
    world.divide_host()
    train, held_out, part = settings.load_data()
    trainer = runs.make_trainer(settings, train, held_out, part, world, _compiles(args, checkpoint))
    trainer.on_epoch, trainer.saver.warn = report, say

    say(
        f"model {settings.model}, data {settings.data} ({len(train):,} training and "
        f"{len(held_out):,} {part} images), backend {backend}"
        + (f", {world.size} processes" if world.size > 1 else "")
    )
    if args.resume:
        say(f"{out or RUNS} {_describe_progress(checkpoint, settings.epochs)}")
    with _folder_or_new(out, world) as out:
        trainer.saver.out = out
        history = trainer.run(args.resume)

    processes = world.size
    if checkpoint is not None and checkpoint.position.epoch >= settings.epochs:
        backend, processes = (checkpoint.environment[name] for name in ("backend", "processes"))
    accuracy, seconds = history[-1]["validation_accuracy"], sum(e["seconds"] for e in history)
    if args.json:
        result = {"test_accuracy": None, "test_samples": 0}
        result |= {f"{part}_accuracy": accuracy, f"{part}_samples": len(held_out)}
        effort = {"train_samples": len(train), "train_seconds": seconds}
        place = {"backend": backend, "processes": processes, "out": str(out)}
        world.print(json.dumps({**result, **effort, **dataclasses.asdict(settings), **place}))
    else:
        world.print(
            f"{part} accuracy {accuracy:.2%} on {len(held_out):,} images of {settings.data}, after "
            f"{seconds:.1f} s of training on the {backend} backend. Saved in {out}"
        )


def _find_run(args: argparse.Namespace) -> tuple[Path | None, Checkpoint | None]:
    """The folder, unless a new one is wanted, and the checkpoint to go on from, if there is one."""
    out = args.out or (_newest_run() if args.resume else None)
    if args.resume and out is not None and (out / CHECKPOINT_FILE).exists():
        return out, runs.read_checkpoint(out)
    if out is not None:
        starting_point(out, resume=False)  # refuses a taken folder before the data is loaded
    if args.resume and not _given_settings(args):
        raise FileNotFoundError(f"nothing to resume: {out or RUNS} has no checkpoint")
    return out, None


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(runs.Settings)]
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _settings(args: argparse.Namespace, checkpoint: Checkpoint | None) -> runs.Settings:
    """The flags that were given, over the resumed run's settings or else the model's recipe."""
    if checkpoint is not None:
        base = runs.saved_settings(checkpoint)
    else:
        recipe = MODELS[args.model or "small"]
        base = runs.Settings("small", "sample", recipe.epochs, recipe.batch_size, recipe.lr, seed=0)
    return dataclasses.replace(base, **_given_settings(args))


def _choose_backend(args: argparse.Namespace, checkpoint: Checkpoint | None) -> str:
    """When resuming, "auto" means the run's own backend, if that works here."""
    if checkpoint is not None and args.backend == "auto":
        with contextlib.suppress(RuntimeError, ValueError):
            minidl.set_backend(checkpoint.environment["backend"])
            return minidl.get_backend().name
    return options.choose_backend(args)


def _compiles(args: argparse.Namespace, checkpoint: Checkpoint | None) -> bool:
    """Without a flag, a resumed run goes on as it began, so that it rounds in the same way."""
    if args.compile is not None:
        return bool(args.compile)
    return checkpoint is None or bool(checkpoint.environment.get("compiled"))


def _describe_progress(checkpoint: Checkpoint | None, epochs: int) -> str:
    if checkpoint is None:
        return "has no checkpoint yet, so training starts from the beginning"
    position = checkpoint.position
    if position.epoch >= epochs:
        return "has already finished"
    return f"goes on from epoch {position.epoch + 1}, batch {position.batch + 1}"


@contextlib.contextmanager
def _folder_or_new(out: Path | None, world: distributed.World) -> Iterator[Path]:
    """`out`, or else a new numbered folder, which is removed again if it stays empty."""
    folder = out or world.on_leader(_new_folder)
    try:
        yield folder
    finally:
        if out is None and world.rank == 0:
            with contextlib.suppress(OSError):
                folder.rmdir()
                RUNS.rmdir()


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

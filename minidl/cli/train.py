"""Train a classifier on a data set, and save it.

Progress goes to standard error, and the result to standard output.
"""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minidl._support.files import printable
from minidl.cli import options
from minidl.data.catalog import CATALOG
from minidl.models.catalog import BUILT_IN, is_custom
from minidl.training import Callback, Trainer, distributed, runs
from minidl.training.checkpoints import CHECKPOINT_FILE, Checkpoint, RunFolder
from minidl.training.recipe import SAMPLE_EPOCHS, Job, Settings

RUNS, FLIPS = Path("runs"), ["horizontal", "vertical", "both"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = options.ModelChoices([*BUILT_IN, "FILE.py:NAME", "MODULE:NAME"])
    add("--model", choices=models, help="the network (default: the weights', or small)")
    add("--weights", metavar="SOURCE", help="start from a run, a file, or a name on Hugging Face")
    add("--freeze", action="store_true", default=None, help="train only the last layer")
    add("--balance", action="store_true", default=None, help="draw all classes equally often")
    add("--data", metavar="SOURCE", help=f"sample (default), {', '.join(CATALOG)}, or a path")
    epochs = f"{_defaults('epochs')}; {SAMPLE_EPOCHS} for small on the sample"
    add("--epochs", type=options.count, metavar="N", help=epochs)
    add("--batch-size", type=options.count, metavar="N", help=_defaults("batch_size"))
    add("--lr", type=options.positive_number, metavar="X", help="peak rate; " + _defaults("lr"))
    add("--seed", type=options.whole_number, metavar="N", help="default: 0")
    add(
        "--validation",
        type=options.positive_number,
        metavar="FRACTION",
        help="hold out this fraction of the training data, and leave the test part unseen",
    )
    add(
        "--patience",
        "--early-stopping",
        type=options.count,
        metavar="N",
        help="stop after N epochs without a lower validation loss, and keep the best weights",
    )
    options.add_reading(parser)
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

    add = parser.add_argument_group("augmentation, in the place of the model's own").add_argument
    add("--shift", type=float, metavar="PIXELS", help="move each image by up to this much")
    add("--rotate", type=float, metavar="DEGREES", help="turn it by up to this much")
    add("--scale", type=float, metavar="FRACTION", help="zoom it by up to this much")
    add("--flip", nargs="?", const=True, choices=FLIPS, help="mirror half of the images")
    add("--crop", type=float, metavar="FRACTION", help="crop away up to this much of its area")
    add("--jitter", type=float, metavar="FRACTION", help="vary its colours by up to this much")
    add("--no-augment", dest="augment", action="store_false", default=None, help="none at all")


def _defaults(name: str) -> str:
    return "default: " + ", ".join(f"{getattr(x, name)} for {key}" for key, x in BUILT_IN.items())


def run(args: argparse.Namespace) -> None:
    alone = contextlib.nullcontext(distributed.ALONE)
    connection = distributed.connect() if args.distributed else alone
    # Training reports a NaN itself, and more clearly than NumPy's warnings do.
    with connection as world, np.errstate(all="ignore"):
        _train(args, world)


@dataclasses.dataclass
class _Report(Callback):
    job: Job

    def on_epoch_saved(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        trainer.world.print(
            f"epoch {entry['epoch']}/{trainer.epochs}: loss {entry['loss']:.4f}, accuracy "
            f"{entry['accuracy']:.2%}, {self.job.held_out_name} accuracy "
            f"{entry['validation_accuracy']:.2%}, "
            f"{len(self.job.train) / entry['seconds']:,.0f} images/s",
            file=sys.stderr,
        )


def _train(args: argparse.Namespace, world: distributed.World) -> None:
    out, checkpoint = world.on_leader(_find_run, args)
    backend = _choose_backend(args, checkpoint)
    world.divide_host()
    if checkpoint is None:
        job = Job.new(_given_settings(args), world)
    else:
        saved = runs.saved_settings(checkpoint)
        job = dataclasses.replace(saved, **_given_settings(args)).load_data(checkpoint.notes)
    settings = job.settings

    world.print(
        printable(f"model {settings.model}, data {settings.data} ")
        + f"({len(job.train):,} training and "
        f"{len(job.held_out):,} {job.held_out_name} images), backend {backend}"
        + (f", {world.size} processes" if world.size > 1 else ""),
        file=sys.stderr,
    )
    world.print(job.source, file=sys.stderr)
    if args.resume:
        progress = _describe_progress(checkpoint, settings.epochs)
        world.print(f"{out or RUNS} {progress}", file=sys.stderr)
    processes, compiles = world.size, "auto" if args.compile is None else args.compile
    if checkpoint is not None and checkpoint.position.is_finished(settings.epochs):
        backend, processes = (checkpoint.environment[name] for name in ("backend", "processes"))
    with _folder_or_new(out, world) as out:
        kept = job.run(out, checkpoint, _Report(job), world=world, compile=compiles)
    place = {"backend": backend, "processes": processes, "out": str(out)}
    world.print(_result(job, kept, place, args.json))


def _result(job: Job, kept: dict[str, Any], place: dict[str, Any], as_json: bool) -> str:
    settings, epochs, seconds = job.settings, kept["epochs"], kept["seconds"]
    scores = {job.held_out_name: (kept["validation_accuracy"], len(job.held_out))}
    if job.test:
        scores = {"test": (kept["test_accuracy"], len(job.test))} | scores
    if as_json:
        # Programs have always found the data's only held-out part under "test".
        is_only_part = not (job.split_from or settings.patience)
        result: dict[str, Any] = {}
        test = scores[job.held_out_name] if is_only_part else (None, 0)
        for part, (accuracy, samples) in ({"test": test} | scores).items():
            result |= {f"{part}_accuracy": accuracy, f"{part}_samples": samples}
        result |= {"train_samples": len(job.train), "train_seconds": seconds}
        result |= {"epochs_trained": epochs, "epoch_kept": kept["epoch"]}
        return json.dumps(result | dataclasses.asdict(settings) | place)
    figures = [f"{part} accuracy {x:.2%} on {n:,} images" for part, (x, n) in scores.items()]
    which = f" with the weights of epoch {kept['epoch']} of {epochs}"
    if not (settings.patience or settings.transfers):
        which = ""
    elif kept["epoch"] == 0:
        which = " with the weights that it began with, which no epoch improved on"
    return printable(
        f"{' and '.join(figures)} of {settings.data}{which}, after {seconds:.1f} s "
        f"of training on the {place['backend']} backend. Saved in {place['out']}"
    )


def _find_run(args: argparse.Namespace) -> tuple[Path | None, Checkpoint | None]:
    """The folder, unless a new one is wanted, and the checkpoint to go on from, if there is one."""
    out = args.out or (_newest_run() if args.resume else None)
    if args.resume and out is not None and (out / CHECKPOINT_FILE).exists():
        checkpoint = runs.read_checkpoint(out)
        if is_custom((saved := runs.saved_settings(checkpoint)).model):
            runs.check_model_is_given(out, saved, args.model)
        return out, checkpoint
    if out is not None:
        RunFolder(out).starting_point(resume=False)  # refuses a taken folder before any work
    if args.resume and not _given_settings(args):
        raise FileNotFoundError(f"nothing to resume: {out or RUNS} has no checkpoint")
    return out, None


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(Settings)]
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _choose_backend(args: argparse.Namespace, checkpoint: Checkpoint | None) -> str:
    """When resuming, "auto" means the run's own backend, if that works here."""
    if checkpoint is not None and args.backend == "auto":
        with contextlib.suppress(RuntimeError, ValueError):
            return options.choose_backend(checkpoint.environment["backend"])
    return options.choose_backend(args.backend)


def _describe_progress(checkpoint: Checkpoint | None, epochs: int) -> str:
    if checkpoint is None:
        return "has no checkpoint yet, so training starts from the beginning"
    position = checkpoint.position
    if position.is_finished(epochs):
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


def _newest_run() -> Path | None:
    numbered = [folder for folder in RUNS.glob("*") if folder.name.isdecimal()]
    return max(numbered, key=lambda folder: int(folder.name), default=None)


def _new_folder() -> Path:
    while True:
        newest = _newest_run()
        folder = RUNS / str(int(newest.name) + 1 if newest else 1)
        RUNS.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):  # another process took this number just now
            folder.mkdir()
            return folder

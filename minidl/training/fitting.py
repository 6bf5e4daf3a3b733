"""`fit`, `evaluate` and `predict`: they check their arguments, and run a model over data."""

import contextlib
import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl import nn, optim
from minidl._support.containers import leaves, map_leaves
from minidl.compiler.compiled import as_asked
from minidl.core import Tensor, backends, no_grad
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.nn.functional.checks import positive
from minidl.training.callbacks import (
    Averaging,
    EarlyStopping,
    EpochLines,
    Freezing,
    Scheduling,
    StepLosses,
    Validation,
)
from minidl.training.checkpoints import RunFolder, settings_of
from minidl.training.distributed import ALONE, World
from minidl.training.metrics import Metrics
from minidl.training.objective import Loss, Objective, StepFunction, converter_for, running
from minidl.training.progress import is_terminal
from minidl.training.trainer import Callback, Trainer

BATCH_SIZE = 128  # for data that comes without a DataLoader, and is not trained on


def fit(
    model: nn.Module,
    data: Any,
    optimizer: optim.Optimizer | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    loss: Loss = F.cross_entropy,
    step: StepFunction | None = None,
    metrics: Mapping[str, Loss] | None = None,
    schedule: optim.Schedule | Sequence[optim.Schedule] | None = None,
    schedule_interval: str = "auto",
    monitor: str | None = None,
    validation: Any = None,
    callbacks: Sequence[Callback | optim.EMA] = (),
    step_losses: bool = False,
    out: str | os.PathLike[str] | RunFolder | None = None,
    resume: bool = False,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
    progress: bool = True,
    world: World = ALONE,
    compile: bool | str = "auto",
) -> list[dict[str, Any]]:
    """Train `model` on `data`: a DataLoader, or a Dataset to be shuffled into batches.

    `batch_size` is by default 64, and the `optimizer` AdamW. `loss(output, target)` returns a
    batch's mean, and so does each function in `metrics`. In the place of `loss`,
    `step(model, batch)` returns the loss, `(loss, output, target)`, or a dict with a "loss".

    `schedule`, one or a list, steps at the `schedule_interval` "batch" or "epoch"; with "auto" only
    a OneCycleLR steps per batch. A ReduceLROnPlateau watches the figure `monitor`, by default the
    validation loss. `validation` is evaluated after each epoch. `callbacks` may hold an EMA.

    With `out`, that folder gets the weights and a checkpoint after each of the `epochs` and on
    Ctrl-C, and `resume` goes on from there. `progress` shows a bar, or prints a line an epoch. The
    ranks of a `world` divide each batch. `compile` says whether to train through `minidl.compile`;
    "auto" does, unless a resumed run began without. If no backend was chosen, a new run takes
    "numba" where that is installed, and a resumed one the backend that it had.

    Returns a dict for each epoch, which `on_epoch` gets too: "epoch", "loss", "accuracy", each
    metric, "lr" and "seconds"; "validation_loss" and so on; and if asked for, the "step_losses".
    """
    if not (optimizer is None or hasattr(optimizer, "zero_grad")):
        raise TypeError(
            f"fit: the third argument is the optimiser, got {type(optimizer).__name__}. "
            "For arrays x and y, write fit(model, minidl.data.Dataset(x, y))"
        )
    folder = out if out is None or isinstance(out, RunFolder) else RunFolder(Path(out))
    if resume and folder is None:
        raise ValueError("fit: resume=True needs the folder to resume from, as out")
    before = world.on_leader(_environment_in, folder) if resume else {}
    if before and compile == "auto":
        compile = before.get("compiled", False)
    model, objective = as_asked("fit", model, compile), Objective("fit", loss, step, metrics)
    loader = _as_loader("fit", data, batch_size, 64, shuffle=True, step=step)
    schedules = _checked_schedules(schedule, schedule_interval, optimizer)
    optimizer = optimizer or optim.AdamW(model.parameters())

    averages, others = _checked_callbacks(callbacks)
    chain: list[Callback] = [Averaging(x, as_asked("fit", x.model, compile)) for x in averages]
    if folder:
        chain.append(Freezing(model, optimizer))
    if step_losses:
        chain.append(StepLosses())
    if validation is not None:
        watchers = EarlyStopping, optim.ReduceLROnPlateau
        is_watched = any(isinstance(x, watchers) for x in (*others, *schedules))
        held_out = _validation_loader(validation, batch_size, step)
        chain.append(Validation(held_out, objective, is_watched))
    if schedules:
        chain.append(Scheduling(schedules, schedule_interval, monitor))
    chain += others
    if progress and not is_terminal():
        chain.append(EpochLines())

    settings = folder.settings if folder else None
    if settings is None and (folder or world.size > 1):
        settings = settings_of(loader, optimizer, schedules, schedule_interval)
    trainer = Trainer(
        model=model,
        loader=loader,
        optimizer=optimizer,
        objective=objective,
        epochs=positive("fit", "epochs", epochs),
        callbacks=chain,
        world=world,
        progress=progress,
        folder=folder,
        settings=settings or {},
        on_epoch=on_epoch,
    )
    with _backend_for_run(before.get("backend")):
        trainer._run(resume)
    return trainer.history


def evaluate(
    model: nn.Module,
    data: Any,
    loss: Loss = F.cross_entropy,
    *,
    batch_size: int | None = None,
    metrics: Mapping[str, Loss] | None = None,
    step: StepFunction | None = None,
    progress: bool = True,
    world: World = ALONE,
    compile: bool | str = "auto",
) -> Metrics:
    """The mean loss and metrics on `data`, a Dataset or a DataLoader, in inference mode.

    `batch_size`, by default 128, `metrics`, `step` and `compile` are as in `fit`. The ranks of a
    `world` take the batches in turn, and each returns the result for all of them.
    """
    objective = Objective("evaluate", loss, step, metrics)
    loader = _as_loader("evaluate", data, batch_size, step=step)
    return objective.measure(as_asked("evaluate", model, compile), loader, world, progress)


def predict(
    model: nn.Module, data: Any, *, batch_size: int | None = None, compile: bool | str = "auto"
) -> Any:
    """The model's outputs `(samples, ...)` for a Dataset or a DataLoader, in inference mode.

    A tuple or a dict of outputs gives one of arrays. The model gets the first of a sample's parts,
    or a whole dict. `batch_size` and `compile` are as in `evaluate`.
    """
    model, convert = as_asked("predict", model, compile), converter_for(model)
    with running(model, training=False), no_grad():
        batches = _as_loader("predict", data, batch_size)
        outputs = [model(convert(x[0] if isinstance(x, tuple) else x)) for x in batches]
    columns = zip(*[[leaf for _, leaf in leaves(output)] for output in outputs], strict=True)
    joined = (
        np.concatenate([x.numpy() for x in xs]) if isinstance(xs[0], Tensor) else xs[0]
        for xs in columns
    )
    return map_leaves(lambda _: next(joined), outputs[0])


def _as_loader(
    op: str,
    data: Any,
    batch_size: int | None,
    default_size: int = BATCH_SIZE,
    shuffle: bool = False,
    step: StepFunction | None = None,
) -> DataLoader:
    """`data` as a DataLoader with at least one batch."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(hasattr(x, "shape") for x in data)
    if is_pair and op != "predict":  # to which these are two samples
        data = Dataset(*data)
    if not isinstance(data, DataLoader):
        data = DataLoader(data, default_size if batch_size is None else batch_size, shuffle)
    elif batch_size not in (None, own := data.batch_size):
        raise ValueError(f"{op}: batch_size is {batch_size}, but the DataLoader's is {own}")
    loader: DataLoader = data
    if not len(loader):
        raise ValueError(f"{op}: the data has no batch. Its samples number {len(loader.dataset)}")
    if step is not None:
        loader = copy.copy(loader)
        loader._keeps_tuples = True
    return loader


def _environment_in(folder: RunFolder) -> dict[str, Any]:
    checkpoint = folder.starting_point(resume=True)
    return checkpoint.environment if checkpoint else {}


def _backend_for_run(recorded: str | None) -> contextlib.AbstractContextManager[Any]:
    """A chosen backend, or else the one that a resumed run `recorded`, or else the fastest."""
    if recorded and not backends.is_chosen():
        with contextlib.suppress(RuntimeError, ValueError):  # it does not run here
            if (backend := backends.load_backend(recorded)).device == "cpu":
                return backends.use_backend(backend)
    backends.prefer_speed()
    return contextlib.nullcontext()


def _checked_schedules(
    schedule: Any, interval: str, optimizer: optim.Optimizer | None
) -> list[optim.Schedule]:
    if interval not in ("auto", "batch", "epoch"):
        raise ValueError(f'fit: schedule_interval is "auto", "batch" or "epoch", got {interval!r}')
    given = schedule if isinstance(schedule, Sequence) else [schedule]
    schedules = [each for each in given if each is not None]
    if any(getattr(each, "optimizer", each) is not optimizer for each in schedules):
        raise ValueError("fit: pass the optimiser that the schedule was made for")
    return schedules


def _checked_callbacks(callbacks: Any) -> tuple[list[optim.EMA], list[Callback]]:
    given = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    averages = [x for x in given if isinstance(x, optim.EMA)]
    others = [x for x in given if isinstance(x, Callback)]
    if len(averages) + len(others) < len(given) or len(averages) > 1:
        raise TypeError(
            "fit: callbacks are instances of minidl.training.Callback, and at most one optim.EMA. "
            "A plain function goes in on_epoch, and a schedule in schedule"
        )
    return averages, others


def _validation_loader(data: Any, batch_size: int | None, step: StepFunction | None) -> DataLoader:
    """Checked now, and not after an epoch of work."""
    loader = _as_loader("fit: validation", data, None, batch_size or BATCH_SIZE, step=step)
    if step is None and isinstance(loader.dataset, Dataset) and loader.dataset.labels is None:
        raise ValueError("fit: the validation data has no labels")
    return loader

"""`fit`: checks its arguments, and hands them to a Trainer and to the Saver of its state."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minidl import nn, optim
from minidl.compiler.compiled import as_asked
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.nn.functional.checks import positive
from minidl.training.callbacks import (
    Averaging,
    Callback,
    EpochLines,
    Scheduling,
    StepLosses,
    Validation,
)
from minidl.training.checkpoints import RunFolder, Saver, settings_of
from minidl.training.distributed import ALONE, World
from minidl.training.evaluation import BATCH_SIZE, as_loader
from minidl.training.objective import Loss, Objective, Step
from minidl.training.progress import is_terminal
from minidl.training.trainer import Trainer


def fit(
    model: nn.Module,
    data: Any,
    optimizer: optim.Optimizer | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    loss: Loss = F.cross_entropy,
    step: Step | None = None,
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
    "auto" does if the model has only minidl's own layers.

    Returns a dict for each epoch, which `on_epoch` gets too: "epoch", "loss", "accuracy", each
    metric, "lr" and "seconds"; "validation_loss" and so on; and if asked for, the "step_losses".
    """
    if not (optimizer is None or hasattr(optimizer, "zero_grad")):
        raise TypeError(
            f"fit: the third argument is the optimiser, got {type(optimizer).__name__}. "
            "For arrays x and y, write fit(model, minidl.data.Dataset(x, y))"
        )
    model, objective = as_asked("fit", model, compile), Objective("fit", loss, step, metrics)
    loader = as_loader("fit", data, batch_size, 64, shuffle=True, step=step)
    schedules = _checked_schedules(schedule, schedule_interval, optimizer)
    optimizer = optimizer or optim.AdamW(model.parameters())

    averages, others = _checked_callbacks(callbacks)
    chain: list[Callback] = [Averaging(x, as_asked("fit", x.model, compile)) for x in averages]
    if step_losses:
        chain.append(StepLosses())
    if validation is not None:
        chain.append(Validation(_validation_loader(validation, batch_size, step)))
    if schedules:
        chain.append(Scheduling(schedules, schedule_interval, monitor))
    chain += others
    if progress and not is_terminal():
        chain.append(EpochLines())

    trainer = Trainer(
        model=model,
        loader=loader,
        optimizer=optimizer,
        objective=objective,
        epochs=positive("fit", "epochs", epochs),
        callbacks=chain,
        world=world,
        progress=progress,
    )
    folder = out if out is None or isinstance(out, RunFolder) else RunFolder(Path(out))
    settings = {}
    if folder is not None or world.size > 1:
        settings = (folder and folder.settings) or settings_of(
            loader, optimizer, schedules, schedule_interval
        )
    with contextlib.ExitStack() as stack:
        for callback in chain:
            stack.callback(callback.close)
        Saver(trainer, folder, settings, on_epoch).train(resume)
    return trainer.history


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


def _validation_loader(data: Any, batch_size: int | None, step: Step | None) -> DataLoader:
    """Checked now, and not after an epoch of work."""
    loader = as_loader("fit: validation", data, None, batch_size or BATCH_SIZE, step=step)
    if step is None and isinstance(loader.dataset, Dataset) and loader.dataset.labels is None:
        raise ValueError("fit: the validation data has no labels")
    return loader

"""The training loop. One process is a World of size 1, so it is also the loop for many."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import nn, optim
from minidl.compiler.compiled import as_asked
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.nn.functional.checks import positive
from minidl.nn.normalization import BatchNorm
from minidl.tape import enable_grad
from minidl.tensor import Tensor
from minidl.training import folder
from minidl.training.checkpoint import Position
from minidl.training.distributed import ALONE, World, running_statistics
from minidl.training.evaluation import (
    BATCH_SIZE,
    Loss,
    Tally,
    as_loader,
    evaluate,
    labelled,
    running,
)
from minidl.training.interrupts import CleanStop, deferred_interrupt
from minidl.training.progress import progress_bar
from minidl.training.resuming import settings_of
from minidl.training.saving import Saver

REPORT_SECONDS = 0.25  # reading the sums waits for the device, so it is done only this often


def fit(
    model: nn.Module,
    data: Any,
    optimizer: optim.Optimizer | None = None,
    *,
    epochs: int = 1,
    loss: Loss = F.cross_entropy,
    schedule: optim.Schedule | None = None,
    validation: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
    progress: bool = True,
    world: World = ALONE,
    compile: bool | str = "auto",
) -> list[dict[str, Any]]:
    """Train `model` on `data`: a DataLoader, or a Dataset to be shuffled into batches of 64.

    The optimiser is by default AdamW. `loss(output, target)` returns a batch's mean. A OneCycleLR
    `schedule` steps after each batch, and any other after each epoch. `validation` is evaluated
    after each epoch. With `out`, that folder gets the weights and a checkpoint after each epoch and
    on Ctrl-C, and `resume` goes on from there. The ranks of a `world` divide each batch. `compile`
    says whether to train through `minidl.compile`; "auto" does if the model has only minidl's own
    layers.

    Returns a dict for each epoch, which `on_epoch` gets too: "epoch", "loss", "accuracy", "seconds"
    and, with `validation`, "validation_loss" and "validation_accuracy".
    """
    model = as_asked("fit", model, compile)
    loader, epochs = as_loader("fit", data, 64, shuffle=True), positive("fit", "epochs", epochs)
    if schedule is not None and schedule.optimizer is not optimizer:
        raise ValueError("fit: pass the optimiser that the schedule was made for")
    optimizer = optimizer or optim.AdamW(model.parameters())
    if validation is not None:  # checked now, and not after an epoch of work
        validation = as_loader("fit: validation", validation, BATCH_SIZE)
        if isinstance(validation.dataset, Dataset) and validation.dataset.labels is None:
            raise ValueError("fit: the validation data has no labels")

    needs_settings = out is not None or world.size > 1
    settings = settings_of(loader, optimizer, schedule) if needs_settings else {}
    saver = Saver(model, optimizer, schedule, world, settings)
    saver.out = None if out is None else Path(out)
    trainer = Trainer(
        model,
        loader,
        optimizer,
        epochs,
        loss,
        schedule,
        validation,
        world,
        saver,
        on_epoch,
        progress,
    )
    return trainer.run(resume)


@dataclass
class Trainer:
    """What `fit` works with."""

    model: nn.Module
    loader: DataLoader
    optimizer: optim.Optimizer
    epochs: int
    loss: Loss
    schedule: optim.Schedule | None
    validation: Any
    world: World
    saver: Saver
    on_epoch: Callable[[dict[str, Any]], None] | None = None
    progress: bool = True
    position: Position = field(default_factory=Position)

    def run(self, resume: bool) -> list[dict[str, Any]]:
        """Train until the last epoch has ended, and return the history."""
        out = self.saver.out
        with (
            folder.claimed(out if self.world.rank == 0 else None),
            deferred_interrupt(out is not None) as interrupted,
        ):
            self.world.broadcast(self.model)
            self.position = self.saver.start(resume, self.epochs)
            while self.position.epoch < self.epochs:
                with running(self.model, training=True), enable_grad():
                    self._train_epoch(interrupted)
                if self.position.batch == len(self.loader):
                    self._finish_epoch()
                else:
                    self._save()
                if any(self.world.gather(interrupted.is_set())):
                    raise CleanStop(f"Training can resume from {out}")
        return self.position.history

    def _step(self, x: Tensor, y: Tensor, weight: float, tally: Tally) -> None:
        output = self.model(x)
        loss = self.loss(output, y)
        self.optimizer.zero_grad()
        loss.backward()
        self.world.average_gradients(self.model, weight)
        self.optimizer.step()
        if isinstance(self.schedule, optim.OneCycleLR):
            self.schedule.step()
        if weight:
            tally.add(loss, output, y)

    def _train_epoch(self, interrupted: Event) -> None:
        """Move `position` on to the end of the epoch, or to the end of a step after Ctrl-C."""
        position, world = self.position, self.world
        if position.order_seed is None:
            position.order_seed = world.epoch_seed(self.loader)
        plan = self._plan(position.order_seed)
        shards = world.fetch(self.loader, plan, position.order_seed, position.batch)
        tally = Tally(position.totals[world.rank :: world.size])

        title = f"epoch {position.epoch + 1}/{self.epochs}"
        started, next_report = time.perf_counter() - position.seconds, 0.0
        shows_bar = self.progress and world.rank == 0
        with progress_bar(title, len(plan), shows_bar, position.batch) as bar:
            for x, y, weight in shards:
                self._step(x, labelled("fit", y), weight, tally)
                position.batch += 1
                bar.update()
                is_due = position.batch == len(plan) or time.perf_counter() > next_report
                if any(world.gather(is_due or interrupted.is_set())):
                    position.totals = world.gather(tally.totals())
                    position.seconds = time.perf_counter() - started
                    bar.set_postfix_str(self._report())
                    next_report = time.perf_counter() + REPORT_SECONDS
                    if any(world.gather(interrupted.is_set())):
                        return

    def _plan(self, seed: int) -> list[NDArray[Any]]:
        plan = self.loader.plan(seed)
        has_batch_norm = any(isinstance(module, BatchNorm) for module in self.model.modules())
        if has_batch_norm and len(plan[-1]) == 1 < len(plan[0]):
            # One sample has no variance. It gets a companion, which is seen twice this epoch.
            plan[-1] = np.concatenate([plan[0][:1], plan[-1]])
        return plan

    def _report(self) -> str:
        metrics = Tally(self.position.totals).metrics()
        self._require_finite("the loss", math.isfinite(metrics.loss))
        accuracy = "" if metrics.accuracy is None else f"accuracy {metrics.accuracy:.2%}, "
        speed = metrics.samples / self.position.seconds
        return f"loss {metrics.loss:.4f}, {accuracy}{speed:,.0f} images/s"

    def _finish_epoch(self) -> None:
        metrics, history = Tally(self.position.totals).metrics(), self.position.history
        entry = {"epoch": len(history) + 1, "loss": metrics.loss, "accuracy": metrics.accuracy}
        entry["seconds"] = self.position.seconds
        if self.validation is not None:
            options: dict[str, Any] = {"progress": self.progress, "world": self.world}
            # If the model is to be compiled, it is already.
            held_out = evaluate(self.model, self.validation, self.loss, compile=False, **options)
            entry |= {"validation_loss": held_out.loss, "validation_accuracy": held_out.accuracy}
        if isinstance(self.schedule, optim.ReduceLROnPlateau):
            name = "loss" if self.schedule.mode == "min" else "accuracy"
            watched = entry.get(f"validation_{name}", entry[name])
            if watched is None:
                raise ValueError('fit: a schedule with mode="max" needs an accuracy to watch')
            self.schedule.step(watched)
        elif self.schedule is not None and not isinstance(self.schedule, optim.OneCycleLR):
            self.schedule.step()
        self._save(Position([*history, entry]))
        if self.on_epoch is not None:
            self.on_epoch(entry)

    def _save(self, position: Position | None = None) -> None:
        """Save the state as that at `position`, which becomes the current one."""
        learnt = [*self.model.parameters(), *running_statistics(self.model.modules())]
        self._require_finite("a weight", all(np.isfinite(x.numpy()).all() for x in learnt))
        self.position = position or self.position
        self.saver.save(self.position)

    def _require_finite(self, what: str, is_finite: bool) -> None:
        if not is_finite:
            raise RuntimeError(
                f"{what} became NaN or infinite in epoch {self.position.epoch + 1}."
                f"{folder.what_is_kept(self.saver.out)} Try a lower learning rate, "
                "or find the op with minidl.detect_anomaly()"
            )

"""The training loop."""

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

from minidl import nn, optim, rng
from minidl.data import DataLoader
from minidl.nn import functional as F
from minidl.nn.functional.checks import positive
from minidl.nn.normalization import BatchNorm
from minidl.serialization import save
from minidl.tape import enable_grad
from minidl.tensor import Tensor
from minidl.training.checkpoint import Checkpoint, Position, check_same_settings
from minidl.training.evaluation import Loss, Tally, as_loader, evaluate, labelled, running
from minidl.training.interrupts import deferred_interrupt
from minidl.training.progress import progress_bar

CHECKPOINT_FILE, MODEL_FILE = "checkpoint.safetensors", "model.safetensors"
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
) -> list[dict[str, Any]]:
    """Train `model` on `data`: a DataLoader, or a Dataset to be shuffled into batches of 64.

    The optimiser is by default AdamW. `loss(output, target)` returns a batch's mean. A OneCycleLR
    `schedule` steps after each batch, and any other after each epoch. `validation` is evaluated
    after each epoch. With `out`, that folder gets the weights and a checkpoint after each epoch and
    on Ctrl-C, and `resume` goes on from there.

    Returns a dict for each epoch, which `on_epoch` gets too: "epoch", "loss", "accuracy", "seconds"
    and, with `validation`, "validation_loss" and "validation_accuracy".
    """
    trainer = Trainer(
        model,
        as_loader("fit", data, 64, shuffle=True),
        optimizer or optim.AdamW(model.parameters()),
        positive("fit", "epochs", epochs),
        loss,
        schedule,
        validation,
        None if out is None else Path(out),
        on_epoch,
        progress,
    )
    return trainer.run(resume)


@dataclass
class Trainer:
    """What `fit` works with. `settings` and `notes` go into the checkpoint."""

    model: nn.Module
    loader: DataLoader
    optimizer: optim.Optimizer
    epochs: int
    loss: Loss
    schedule: optim.Schedule | None
    validation: Any
    out: Path | None
    on_epoch: Callable[[dict[str, Any]], None] | None
    progress: bool
    settings: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    position: Position = field(default_factory=Position)

    def run(self, resume: bool) -> list[dict[str, Any]]:
        """Train until the last epoch has ended, and return the history."""
        self._start(resume)
        with (
            running(self.model, training=True),
            enable_grad(),
            deferred_interrupt(self.out is not None) as interrupted,
        ):
            while self.position.epoch < self.epochs:
                self._finish_epoch(self._train_epoch(interrupted))
        return self.position.history

    def _step(self, x: Tensor, y: Tensor, tally: Tally) -> None:
        output = self.model(x)
        loss = self.loss(output, y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if isinstance(self.schedule, optim.OneCycleLR):
            self.schedule.step()
        tally.add(loss, output, y)

    def _train_epoch(self, interrupted: Event) -> Tally:
        position, tally = self.position, Tally(*self.position.totals)
        if position.order_seed is None:
            position.order_seed = rng.draw_seed() if self.loader.shuffle else 0
        plan = self._plan(position.order_seed)
        title = f"epoch {position.epoch + 1}/{self.epochs}"
        reported = time.perf_counter()
        started = reported - position.seconds
        with progress_bar(title, len(plan), self.progress, position.batch) as bar:
            for x, y in self.loader.fetch(plan[position.batch :]):
                self._step(x, labelled("fit", y), tally)
                position.batch += 1
                bar.update()
                now, is_last = time.perf_counter(), position.batch == len(plan)
                if is_last or interrupted.is_set() or now - reported > REPORT_SECONDS:
                    position.totals, reported = tally.totals(), now
                    position.seconds = time.perf_counter() - started
                    self._require_finite("the loss", math.isfinite(position.totals[0]))
                    bar.set_postfix_str(_describe(tally, position.seconds), refresh=False)
                    if interrupted.is_set():
                        self._save()
                        raise KeyboardInterrupt(f"Training can resume from {self.out}")
        return tally

    def _plan(self, seed: int) -> list[NDArray[Any]]:
        plan = self.loader.plan(seed)
        has_batch_norm = any(isinstance(module, BatchNorm) for module in self.model.modules())
        if has_batch_norm and len(plan[-1]) == 1 < len(plan[0]):
            # One sample has no variance. It gets a companion, which is seen twice this epoch.
            plan[-1] = np.concatenate([plan[0][:1], plan[-1]])
        return plan

    def _finish_epoch(self, tally: Tally) -> None:
        metrics, history = tally.metrics(), self.position.history
        entry = {"epoch": len(history) + 1, "loss": metrics.loss, "accuracy": metrics.accuracy}
        entry["seconds"] = self.position.seconds
        if self.validation is not None:
            held_out = evaluate(self.model, self.validation, self.loss, progress=self.progress)
            entry |= {"validation_loss": held_out.loss, "validation_accuracy": held_out.accuracy}
        if self.schedule is not None and not isinstance(self.schedule, optim.OneCycleLR):
            self.schedule.step()
        self._save(Position([*history, entry]))
        if self.on_epoch is not None:
            self.on_epoch(entry)

    def _require_finite(self, what: str, is_finite: bool) -> None:
        if not is_finite:
            kept = f" The last good checkpoint in {self.out} is whole." if self.out else ""
            raise RuntimeError(
                f"{what} became NaN or infinite in epoch {self.position.epoch + 1}.{kept} "
                "Try a lower learning rate, or find the op with minidl.detect_anomaly()"
            )

    # Checkpoints

    def _start(self, resume: bool) -> None:
        """Go on from the checkpoint in `out`, or write a first one there."""
        if self.out is None:
            if resume:
                raise ValueError("fit: resume=True needs the folder to resume from, as out")
            return
        self.settings = {
            "samples": len(self.loader.dataset),
            "batch_size": self.loader.batch_size,
            "shuffle": self.loader.shuffle,
            "optimizer": type(self.optimizer).__name__,
            "lr": self.optimizer.defaults.get("lr"),
            "schedule": self.schedule and type(self.schedule).__name__,
            "schedule_steps": getattr(self.schedule, "total_steps", None),
            **self.settings,
        }
        if resume and (self.out / CHECKPOINT_FILE).exists():
            checkpoint = Checkpoint.read(self.out / CHECKPOINT_FILE)
            check_same_settings(checkpoint.settings, self.settings)
            checkpoint.restore(self.model, self.optimizer, self.schedule)
            self.position = checkpoint.position
            return
        if any((self.out / name).exists() for name in (CHECKPOINT_FILE, MODEL_FILE)):
            raise FileExistsError(
                f"{self.out} already holds a run. Resume it, or choose another folder"
            )
        self.out.mkdir(parents=True, exist_ok=True)
        self._save()

    def _save(self, position: Position | None = None) -> None:
        """Write the state as it is at `position`, which becomes the current one."""
        position = position or self.position
        if self.out is not None:
            weights = self.model.state_dict()
            finite = all(np.isfinite(p.numpy()).all() for p in self.model.parameters())
            self._require_finite("a weight", finite)
            schedule = None if self.schedule is None else self.schedule.state_dict()
            states = self.optimizer.state_dict(), schedule, rng.get_rng_state()
            checkpoint = Checkpoint(weights, *states, position, self.settings, self.notes)
            # The weights go first, so that a finished checkpoint vouches for them.
            if position.epoch or position.batch:
                save(weights, self.out / MODEL_FILE)
            checkpoint.write(self.out / CHECKPOINT_FILE)
        self.position = position


def _describe(tally: Tally, seconds: float) -> str:
    metrics = tally.metrics()
    accuracy = "" if metrics.accuracy is None else f"accuracy {metrics.accuracy:.2%}, "
    return f"loss {metrics.loss:.4f}, {accuracy}{metrics.samples / seconds:,.0f} images/s"

"""The training loop. One process is a World of size 1, so it is also the loop for many."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import nn, optim
from minidl.core.engine import enable_grad
from minidl.data import DataLoader
from minidl.nn.normalization import BatchNorm
from minidl.training.callbacks import Callback
from minidl.training.checkpoints import DivergedError, Position
from minidl.training.distributed import World
from minidl.training.interrupts import CleanStop
from minidl.training.metrics import Tally
from minidl.training.objective import Objective, converter_for, running
from minidl.training.progress import describe, progress_bar

REPORT_SECONDS = 0.25  # reading the sums waits for the device, so it is done only this often


@dataclass(kw_only=True, eq=False)
class Trainer:
    """What a callback is handed. It may read `model`, `optimizer`, `loader`, `epochs` and `world`.

    `validated_model` is the model itself, or its average if an EMA is among the callbacks.
    """

    model: nn.Module
    loader: DataLoader
    optimizer: optim.Optimizer
    objective: Objective
    epochs: int
    callbacks: Sequence[Callback]
    world: World
    progress: bool
    position: Position = field(default_factory=Position)

    def __post_init__(self) -> None:
        self.validated_model = self.model
        self._loss: Any = math.nan

    @property
    def history(self) -> list[dict[str, Any]]:
        """An entry for each finished epoch."""
        return self.position.history

    @property
    def steps(self) -> int:
        """The number of optimiser steps so far."""
        return self.position.steps

    @property
    def loss(self) -> float:
        """The last batch's loss, over all ranks."""
        return float(self._loss)

    @property
    def lr(self) -> float:
        """The first group's learning rate in the last step."""
        return self.position.lr

    def stop(self) -> None:
        """End training after this step. An epoch that it cuts short still gets its entry."""
        self.position.is_stopped = True

    def _run(self, save: Callable[[bool], None], interrupted: Event) -> None:
        """Train to the end. `save(ends_epoch)` is called wherever training could resume."""
        while self.position.epoch < self.epochs and not self.position.is_stopped:
            with running(self.model, training=True), enable_grad():
                self._train_epoch(interrupted)
            ends_epoch = self.position.is_stopped or self.position.batch == len(self.loader)
            if ends_epoch:
                self._finish_epoch()
            save(ends_epoch)
            if any(self.world.gather(interrupted.is_set())):
                raise CleanStop

    def _step(self, batch: Any, samples: int, weight: float, tally: Tally) -> None:
        """`weight` is this rank's share of the batch."""
        loss, sums = self.objective(self.model, batch, samples)
        self.optimizer.zero_grad()
        loss.backward()
        self.world.average_gradients(self.model, weight)
        self.optimizer.step()

        if weight:
            tally.add(sums)
        self._loss = loss.detach()
        if self.world.size > 1:
            self._loss = sum(self.world.gather(loss.item() * weight))
        self.position.lr = float(self.optimizer.param_groups[0].get("lr", math.nan))
        self.position.batch += 1
        self.position.steps += 1
        for callback in self.callbacks:
            callback.on_batch_end(self)

    def _train_epoch(self, interrupted: Event) -> None:
        """Move `position` on to the end of the epoch, or to the end of a step after a stop."""
        position, world, convert = self.position, self.world, converter_for(self.model)
        if position.order_seed is None:
            position.order_seed = world.epoch_seed(self.loader)
        plan = self._plan(position.order_seed)
        shards = world._batches(self.loader, plan, position.order_seed, position.batch)
        tally = Tally(position.totals[world.rank :: world.size])

        title = f"epoch {position.epoch + 1}/{self.epochs}"
        started, next_report = time.perf_counter() - position.seconds, 0.0
        with progress_bar(
            title, len(plan), self.progress and world.rank == 0, position.batch
        ) as bar:
            for batch, samples, weight in shards:
                self._step(convert(batch), samples, weight, tally)
                bar.update()
                is_due = position.batch == len(plan) or time.perf_counter() > next_report
                if any(world.gather(is_due or position.is_stopped or interrupted.is_set())):
                    position.totals = world.gather(tally.totals())
                    position.seconds = time.perf_counter() - started
                    bar.set_postfix_str(self._report())
                    next_report = time.perf_counter() + REPORT_SECONDS
                    position.is_stopped = any(world.gather(position.is_stopped))
                    if position.is_stopped or any(world.gather(interrupted.is_set())):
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
        if not math.isfinite(metrics.loss):
            raise DivergedError(
                f"the loss became NaN or infinite in epoch {self.position.epoch + 1}"
            )
        speed = metrics.samples / max(self.position.seconds, 1e-9)
        return f"{describe(metrics.as_dict())}, {speed:,.0f} images/s"

    def _finish_epoch(self) -> None:
        figures = Tally(self.position.totals).metrics().as_dict()
        entry = {"epoch": self.position.epoch + 1, **figures}
        entry |= {"lr": self.lr, "seconds": self.position.seconds}
        self.position.start_next_epoch(entry)
        for callback in self.callbacks:
            callback.on_epoch_end(self, entry)
        self.position.is_stopped = any(self.world.gather(self.position.is_stopped))

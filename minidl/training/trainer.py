"""The training loop, which saves its own state, and Callback, through which others steer it.

One process is a World of size 1, so this is also the loop for many.
"""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import nn, optim
from minidl.backend.cpu.threads import get_num_threads
from minidl.compiler.compiled import Compiled
from minidl.core import engine, rng
from minidl.data import DataLoader
from minidl.nn.normalization import BatchNorm
from minidl.training.checkpoints import Checkpoint, Position, RunFolder, differences
from minidl.training.distributed import World, running_statistics
from minidl.training.interrupts import CleanStop, deferred_interrupt
from minidl.training.metrics import Tally
from minidl.training.objective import Objective, converter_for, running
from minidl.training.progress import describe, progress_bar

REPORT_SECONDS = 0.25  # reading the sums waits for the device, so it is done only this often


class Callback:
    """Override the methods that you need. Each gets the `Trainer`, and runs on every rank.

    What `state_dict` returns is saved in each checkpoint, and handed back before a resumed run.
    """

    def on_train_begin(self, trainer: Trainer) -> None:
        """Called before the first step, also of a resumed run."""

    def on_batch_end(self, trainer: Trainer) -> None:
        """Called after each optimiser step."""

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        """Called with the history's new entry, to which it may add, before the checkpoint."""

    def on_epoch_saved(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        """Called after the checkpoint. It suits reports, but a change comes too late for it."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Called after the last epoch. The weights that it leaves in the model are the result."""

    def close(self) -> None:
        """Called last, however training ends."""

    def state_dict(self) -> dict[str, Any]:
        """What must survive a resume, in a form that `minidl.save` takes."""
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`."""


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
    folder: RunFolder | None = None  # which only the leader touches, so ranks need not share it
    # What a resume, and each rank, must match
    settings: dict[str, Any] = field(default_factory=dict)
    on_epoch: Callable[[dict[str, Any]], None] | None = None

    def __post_init__(self) -> None:
        self.validated_model = self.model
        self._loss: Any = math.nan
        self._resumed: Checkpoint | None = None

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

    # The loop

    def _run(self, resume: bool) -> None:
        """Train from the start or from the folder's checkpoint, to the end."""
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                stack.callback(callback.close)
            leader, *others = self.world.gather(self.settings)
            for other in others:
                if found := differences(leader, other, "is {} on rank 0, but {} on another"):
                    raise ValueError(f"all ranks need the same data and settings: {found}")
            if self.folder and self.world.rank == 0:
                stack.enter_context(self.folder.claimed())
            interrupted = stack.enter_context(deferred_interrupt(self.folder is not None))

            self._begin(resume)
            steps_before = self.steps
            while not self.position.is_finished(self.epochs):
                with running(self.model, training=True), engine.enable_grad():
                    is_whole = self._train_epoch(interrupted)
                if is_whole or self.position.is_stopped:
                    self._finish_epoch()
                else:
                    self._save()
                if self.folder and any(self.world.gather(interrupted.is_set())):
                    raise CleanStop(f"Training can resume from {self.folder.path}")
            self._end(has_trained=self.steps > steps_before)

    def _begin(self, resume: bool) -> None:
        self.world.broadcast(self.model)
        self._resumed = self._restore(self.folder, resume) if self.folder else None
        for callback in self.callbacks:
            callback.on_train_begin(self)
        if self._resumed is None:
            self._save()  # keeps the settings, and finds a full disk before any work
        else:
            rng.set_rng_state(self._resumed.random_state)  # whatever the callbacks have drawn
            self._call_on_epoch()

    def _step(self, batch: Any, samples: int, weight: float, tally: Tally) -> None:
        """`weight` is this rank's share of the batch."""
        loss, sums = self.objective(self.model, batch, samples)
        self.optimizer.zero_grad()
        if sums:  # or else the batch has no label that counts
            loss.backward()
            self._loss = loss.detach()
        self.world.average_gradients(self.model, weight)
        self.optimizer.step()

        if weight:
            tally.add(sums)
        if self.world.size > 1:
            self._loss = sum(self.world.gather(self.loss * weight))
        self.position.lr = float(self.optimizer.param_groups[0].get("lr", math.nan))
        self.position.batch += 1
        self.position.steps += 1
        for callback in self.callbacks:
            callback.on_batch_end(self)

    def _train_epoch(self, interrupted: Event) -> bool:
        """Take steps until the epoch ends, which it returns as True, or training is stopped."""
        position, world, convert = self.position, self.world, converter_for(self.model)
        if position.order_seed is None:
            position.order_seed = world.epoch_seed(self.loader)
        plan = self._plan(position.order_seed)
        shards = world._batches(self.loader, plan, position.order_seed, position.batch)
        tally = Tally(position.totals[world.rank :: world.size])

        title = f"epoch {position.epoch + 1}/{self.epochs}"
        started, next_report = time.perf_counter() - position.seconds, 0.0
        is_shown = self.progress and world.rank == 0
        with progress_bar(title, len(plan), is_shown, position.batch) as bar:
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
                        break
        learnt = [*self.model.parameters(), *running_statistics(self.model.modules())]
        if not all(np.isfinite(x.numpy()).all() for x in learnt):
            raise self._diverged("a weight")
        return position.batch >= len(plan)

    def _plan(self, seed: int) -> list[NDArray[Any]]:
        plan = self.loader.plan(seed)
        has_batch_norm = any(isinstance(module, BatchNorm) for module in self.model.modules())
        if has_batch_norm and len(plan[-1]) == 1 < len(plan[0]):
            # One sample has no variance. It gets a companion, which is seen twice this epoch.
            plan[-1] = np.concatenate([plan[0][:1], plan[-1]])
        return plan

    def _report(self) -> str:
        metrics = Tally(self.position.totals).metrics()
        if metrics.samples and not math.isfinite(metrics.loss):
            raise self._diverged("the loss")
        speed = metrics.samples / max(self.position.seconds, 1e-9)
        return f"{describe(metrics.as_dict())}, {speed:,.0f} images/s"

    def _diverged(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"{what} became NaN or infinite in epoch {self.position.epoch + 1}."
            f"{self.folder.what_is_kept() if self.folder else ''} Try a lower learning rate, "
            "or find the op with minidl.detect_anomaly()"
        )

    def _finish_epoch(self) -> None:
        figures = Tally(self.position.totals).metrics().as_dict()
        entry = {"epoch": self.position.epoch + 1, **figures}
        entry |= {"lr": self.lr, "seconds": self.position.seconds}
        self.position.start_next_epoch(entry)
        for callback in self.callbacks:
            callback.on_epoch_end(self, entry)
        self.position.is_stopped = any(self.world.gather(self.position.is_stopped))
        self.position.owes_on_epoch = self.on_epoch is not None
        self._save()
        for callback in self.callbacks:
            callback.on_epoch_saved(self, entry)
        self._call_on_epoch()

    def _call_on_epoch(self) -> None:
        """It may read the checkpoint, and may change the rate. So it runs between two saves."""
        is_owed, self.position.owes_on_epoch = self.position.owes_on_epoch, False
        if not (is_owed and self.on_epoch):
            return
        try:
            self.on_epoch(self.history[-1])
        except BaseException:
            if self.world.size == 1:  # other ranks would not join in
                self._save()
            raise
        self._save()

    def _end(self, has_trained: bool) -> None:
        """A callback may put other weights in the model. The checkpoint keeps the last ones too.

        A resume that had nothing left to train keeps its result, whatever new callbacks do.
        """
        last = self.model.state_dict()
        for callback in self.callbacks:
            keeps = None if has_trained or self._is_restored(callback) else self.model.state_dict()
            callback.on_train_end(self)
            if keeps:
                self.model.load_state_dict(keeps)
        if not has_trained and self._resumed and self._resumed.result:
            self.model.load_state_dict(self._resumed.result)
        elif any((x != last[key]).any() for key, x in self.model.state_dict().items()):
            self._save(last)

    # Saving and resuming

    def _save(self, last_weights: dict[str, Any] | None = None) -> None:
        if folder := self.folder:
            self.world.on_leader(lambda: folder.save(self._checkpoint(folder, last_weights)))

    def _checkpoint(self, folder: RunFolder, last_weights: dict[str, Any] | None) -> Checkpoint:
        weights = self.model.state_dict()
        return Checkpoint(
            weights=last_weights or weights,
            result=weights if last_weights else {},
            optimizer=self.optimizer.state_dict(),
            callbacks={name: x.state_dict() for name, x in self._named_callbacks().items()},
            random_state=rng.get_rng_state(),
            position=self.position,
            settings=self.settings,
            environment=self._environment(),
            notes=folder.notes,
        )

    def _restore(self, folder: RunFolder, resume: bool) -> Checkpoint | None:
        """Go back to the folder's checkpoint, if there is one to go on from, and return it."""
        checkpoint = self.world.on_leader(folder.starting_point, resume)
        if checkpoint is None:
            return None
        checkpoint.check_settings(self.settings)
        self.model.load_state_dict(checkpoint.weights)
        callbacks = self._named_callbacks()
        for name, state in checkpoint.callbacks.items():
            if name in callbacks:
                callbacks[name].load_state_dict(state)
        self.optimizer.load_state_dict(checkpoint.optimizer)
        self.position = position = checkpoint.position
        # Without the callback that stopped it, a run may go on.
        position.is_stopped &= checkpoint.callbacks.keys() - {"EpochLines"} <= callbacks.keys()
        position.steps = position.steps or position.epoch * len(self.loader) + position.batch

        found = differences({"compiled": False} | checkpoint.environment, self._environment())
        if found and not position.is_finished(self.epochs) and self.world.rank == 0:
            message = f"the result will not match an unbroken run bit for bit: {found}"
            warnings.warn(message, stacklevel=2)
        self.world.on_leader(folder.mend_weights, checkpoint)
        return checkpoint

    def _is_restored(self, callback: Callback) -> bool:
        """Whether it got its state from a checkpoint, and is not new to this run."""
        saved = self._resumed.callbacks if self._resumed else {}
        return any(x is callback and name in saved for name, x in self._named_callbacks().items())

    def _environment(self) -> dict[str, Any]:
        """What decides the order of sums, and so their rounding."""
        return {
            "backend": self.model.parameters()[0].backend.name,
            "threads": get_num_threads(),
            "processes": self.world.size,
            "compiled": isinstance(self.model, Compiled),
        }

    def _named_callbacks(self) -> dict[str, Callback]:
        """By their classes' names. A second of one class is "Name 2"."""
        named, counts = {}, Counter[str]()
        for callback in self.callbacks:
            counts[name := type(callback).__name__] += 1
            named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
        return named

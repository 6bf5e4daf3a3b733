"""Saves the state of training to its folder, and brings it back."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl import rng
from minidl.tensor import Tensor
from minidl.training import folder as folders
from minidl.training.callbacks import Callback
from minidl.training.checkpoint import Checkpoint
from minidl.training.distributed import running_statistics
from minidl.training.folder import RunFolder
from minidl.training.interrupts import CleanStop, deferred_interrupt
from minidl.training.resuming import differences, environment_of
from minidl.training.trainer import DivergedError, Trainer


@dataclass
class Saver:
    """Runs a Trainer with checkpoints, or without if there is no `folder`.

    Only the leader touches the folder, so the ranks need no shared file system.
    """

    trainer: Trainer
    folder: RunFolder | None
    settings: dict[str, Any]
    on_epoch: Callable[[dict[str, Any]], None] | None

    def train(self, resume: bool) -> None:
        """Train from the start or from the checkpoint, to the end."""
        trainer, world = self.trainer, self.trainer.world
        leader, *others = world.gather(self.settings)
        for other in others:
            if found := differences(leader, other, "is {} on rank 0, but {} on another"):
                raise ValueError(f"all ranks need the same data and settings: {found}")

        path = self.folder.path if self.folder else None
        with (
            folders.claimed(path if world.rank == 0 else None),
            deferred_interrupt(path is not None) as interrupted,
        ):
            world.broadcast(trainer.model)
            self._begin(resume)
            try:
                trainer._run(self._save_and_report, interrupted)
            except CleanStop:
                raise CleanStop(f"Training can resume from {path}") from None
            except DivergedError as error:
                raise RuntimeError(
                    f"{error}.{folders.what_is_kept(path)} Try a lower learning rate, "
                    "or find the op with minidl.detect_anomaly()"
                ) from None
            self._end()

    def _begin(self, resume: bool) -> None:
        trainer, checkpoint = self.trainer, None
        if self.folder is not None:
            checkpoint = trainer.world.on_leader(folders.starting_point, self.folder.path, resume)
        elif resume:
            raise ValueError("fit: resume=True needs the folder to resume from, as out")
        if checkpoint is not None:
            self._restore(checkpoint)
        for callback in trainer.callbacks:
            callback.on_train_begin(trainer)
        if checkpoint is None:
            self._save()  # keeps the settings, and finds a full disk before any work
            return
        rng.set_rng_state(checkpoint.random_state)  # whatever the callbacks have drawn
        if trainer.position.owes_on_epoch:
            self._call_on_epoch()

    def _restore(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None
        trainer, position = self.trainer, checkpoint.position
        if found := differences(checkpoint.settings, self.settings):
            raise ValueError(f"cannot resume with other settings: {found}")
        trainer.model.load_state_dict(checkpoint.weights)
        callbacks = self._named_callbacks()
        for name, state in checkpoint.callbacks.items():
            if name in callbacks:
                callbacks[name].load_state_dict(state)
        trainer.optimizer.load_state_dict(checkpoint.optimizer)
        # Without the callback that stopped it, a run may go on.
        position.is_stopped &= checkpoint.callbacks.keys() - {"EpochLines"} <= callbacks.keys()
        position.steps = position.steps or position.epoch * len(trainer.loader) + position.batch
        trainer.position = position

        then = {"compiled": False} | checkpoint.environment  # the entry is optional
        found = differences(then, environment_of(trainer.model, trainer.world))
        goes_on = position.epoch < trainer.epochs and not position.is_stopped
        if found and goes_on and trainer.world.rank == 0:
            message = f"the result will not match an unbroken run bit for bit: {found}"
            warnings.warn(message, stacklevel=2)
        trainer.world.on_leader(folders.mend_weights, self.folder.path, checkpoint)

    def _save_and_report(self, ends_epoch: bool) -> None:
        trainer = self.trainer
        learnt = [*trainer.model.parameters(), *running_statistics(trainer.model.modules())]
        if not all(np.isfinite(x.numpy()).all() for x in learnt):
            epoch = trainer.position.epoch + (not ends_epoch)
            raise DivergedError(f"a weight became NaN or infinite in epoch {epoch}")
        trainer.position.owes_on_epoch = ends_epoch and self.on_epoch is not None
        self._save()
        if ends_epoch:
            for callback in trainer.callbacks:
                callback.on_epoch_saved(trainer, trainer.history[-1])
        if trainer.position.owes_on_epoch:
            self._call_on_epoch()

    def _call_on_epoch(self) -> None:
        """It may read the checkpoint, and may change the rate. So it runs between two saves."""
        self.trainer.position.owes_on_epoch = False
        try:
            if self.on_epoch is not None:
                self.on_epoch(self.trainer.history[-1])
        except BaseException:
            if self.trainer.world.size == 1:  # other ranks would not join in
                self._save()
            raise
        self._save()

    def _end(self) -> None:
        """A callback may put other weights in the model. The checkpoint keeps the last ones too."""
        trainer = self.trainer
        last = trainer.model.state_dict()
        for callback in trainer.callbacks:
            callback.on_train_end(trainer)
        if any((x != last[key]).any() for key, x in trainer.model.state_dict().items()):
            self._save(last)

    def _save(self, last_weights: dict[str, Tensor] | None = None) -> None:
        if (folder := self.folder) is not None:
            self.trainer.world.on_leader(
                lambda: folders.store(folder.path, self._snapshot(folder.notes, last_weights))
            )

    def _snapshot(
        self, notes: dict[str, Any], last_weights: dict[str, Tensor] | None
    ) -> Checkpoint:
        trainer, weights = self.trainer, self.trainer.model.state_dict()
        return Checkpoint(
            weights=last_weights or weights,
            result=weights if last_weights else {},
            optimizer=trainer.optimizer.state_dict(),
            callbacks={name: x.state_dict() for name, x in self._named_callbacks().items()},
            random_state=rng.get_rng_state(),
            position=trainer.position,
            settings=self.settings,
            environment=environment_of(trainer.model, trainer.world),
            notes=notes,
        )

    def _named_callbacks(self) -> dict[str, Callback]:
        """By their classes' names. A second of one class is "Name 2"."""
        named, counts = {}, Counter[str]()
        for callback in self.trainer.callbacks:
            counts[name := type(callback).__name__] += 1
            named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
        return named

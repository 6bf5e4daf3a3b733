"""The callbacks that `fit` makes of its own arguments."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from minidl import nn, optim
from minidl.data import DataLoader
from minidl.training.callbacks import Callback, watched
from minidl.training.evaluation import measure
from minidl.training.progress import describe
from minidl.training.trainer import Trainer


@dataclass
class Validation(Callback):
    """Adds the figures on held-out data to each entry."""

    loader: DataLoader

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        arguments = self.loader, trainer.objective, trainer.world, trainer.progress
        figures = measure(trainer.validated_model, *arguments).as_dict()
        entry |= {f"validation_{name}": value for name, value in figures.items()}


@dataclass
class Scheduling(Callback):
    """Steps each schedule after every "batch" or every "epoch", or as it is usually stepped."""

    schedules: Sequence[optim.Schedule]
    interval: str
    monitor: str | None

    def on_batch_end(self, trainer: Trainer) -> None:
        for schedule in filter(self._steps_per_batch, self.schedules):
            if isinstance(schedule, optim.ReduceLROnPlateau):
                schedule.step(trainer.loss)
            else:
                schedule.step()

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        for schedule in [x for x in self.schedules if not self._steps_per_batch(x)]:
            if isinstance(schedule, optim.ReduceLROnPlateau):
                usual = "loss" if schedule.mode == "min" else "accuracy"
                usual = f"validation_{usual}" if "validation_loss" in entry else usual
                schedule.step(watched("ReduceLROnPlateau", entry, self.monitor or usual))
            else:
                schedule.step()

    def _steps_per_batch(self, schedule: optim.Schedule) -> bool:
        if self.interval != "auto":
            return self.interval == "batch"
        parts = schedule.schedulers if isinstance(schedule, optim.SequentialLR) else [schedule]
        return any(isinstance(part, optim.OneCycleLR) for part in parts)

    def state_dict(self) -> dict[str, Any]:
        return {"schedules": [schedule.state_dict() for schedule in self.schedules]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for schedule, state in zip(self.schedules, saved["schedules"], strict=True):
            schedule.load_state_dict(state)


@dataclass
class Averaging(Callback):
    """Updates an EMA, whose weights are the ones that are validated, and the result."""

    ema: optim.EMA
    model: nn.Module  # the EMA's, perhaps compiled

    def on_train_begin(self, trainer: Trainer) -> None:
        trainer.world.broadcast(self.ema.model)
        trainer.validated_model = self.model

    def on_batch_end(self, trainer: Trainer) -> None:
        self.ema.update()

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.model.load_state_dict(self.ema.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self.ema.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.ema.load_state_dict(saved)


@dataclass
class StepLosses(Callback):
    """Adds the list of each step's loss to each entry."""

    losses: list[float] = field(default_factory=list)

    def on_batch_end(self, trainer: Trainer) -> None:
        self.losses.append(trainer.loss)

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        entry["step_losses"], self.losses = self.losses, []

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.losses = list(saved["losses"])


class EpochLines(Callback):
    """Prints each entry, where no terminal shows a bar."""

    def on_epoch_saved(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        line = f"epoch {entry['epoch']}/{trainer.epochs}: {describe(entry)}"
        trainer.world.print(line, file=sys.stderr)

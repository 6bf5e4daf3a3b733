"""The callbacks: those that users pass to `fit`, then those that `fit` makes of its arguments."""

import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minidl import nn, optim
from minidl._support.extras import require
from minidl._support.files import as_csv, atomic_write
from minidl.core import checked_count
from minidl.data import DataLoader
from minidl.training.checkpoints import differences, fingerprint
from minidl.training.objective import Objective
from minidl.training.progress import describe
from minidl.training.trainer import Callback, Trainer


def _figure(who: str, entry: Mapping[str, Any], name: str) -> float:
    """The figure called `name` in a history entry."""
    if entry.get(name) is None:
        known = ", ".join(key for key, value in entry.items() if isinstance(value, float))
        lacks_validation = name.startswith("val") and "validation_loss" not in entry
        fix = " Pass validation= to fit." if lacks_validation else ""
        raise ValueError(f"{who}: the history has no {name!r}.{fix} It has {known}")
    return float(entry[name])


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row in which the figure `monitor` has not improved.

    An improvement exceeds `min_delta`. `mode` is "min" or "max", or "auto" to tell from a usual
    name. With `restore_best`, the model and its file end with the weights of `best_epoch`.
    """

    _LOWER = "loss", "error", "mae", "mse"
    _HIGHER = "accuracy", "dice", "iou", "f1", "auc", "precision", "recall", "psnr"

    def __init__(
        self,
        monitor: str = "validation_loss",
        patience: int = 3,
        restore_best: bool = True,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
    ) -> None:
        if mode == "auto" and monitor.lower().endswith(self._LOWER + self._HIGHER):
            mode = "min" if monitor.lower().endswith(self._LOWER) else "max"
        if mode not in ("min", "max"):
            raise ValueError(f'EarlyStopping: for {monitor!r}, pass mode="min" or mode="max"')
        if not min_delta >= 0:
            raise ValueError(f"EarlyStopping: min_delta must not be negative, got {min_delta}")
        self.monitor, self.patience = monitor, checked_count("EarlyStopping", "patience", patience)
        self.restore_best, self.min_delta, self.mode = restore_best, min_delta, mode
        self._forget()

    def _forget(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.best_epoch, self._weights = 0, dict[str, Any]()

    def on_train_begin(self, trainer: Trainer) -> None:
        if not trainer._is_restored(self):  # this object may have served an earlier run
            self._forget()

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        if self._improves(entry):
            self.best, self.best_epoch = float(entry[self.monitor]), entry["epoch"]
            self._weights = trainer.validated_model.state_dict() if self.restore_best else {}
        elif entry["epoch"] - self.best_epoch >= self.patience:
            trainer.stop()

    def _improves(self, entry: Mapping[str, Any]) -> bool:
        value = _figure("EarlyStopping", entry, self.monitor)
        return (self.best - value if self.mode == "min" else value - self.best) > self.min_delta

    def on_train_end(self, trainer: Trainer) -> None:
        if self.restore_best and self._weights:
            trainer.model.load_state_dict(self._weights)

    def state_dict(self) -> dict[str, Any]:
        best = {"best": self.best, "best_epoch": self.best_epoch, "weights": self._weights}
        return {"monitor": [self.monitor, self.mode], **best}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["monitor"] != [self.monitor, self.mode]:
            watched = " with ".join(saved["monitor"])
            raise ValueError(f"cannot resume: EarlyStopping watched {watched}")
        self.best, self.best_epoch = saved["best"], saved["best_epoch"]
        self._weights = saved["weights"]


class CSVLogger(Callback):
    """Keeps the history in the file at `path`, with a row for each epoch.

    The file is replaced each time, so after a resume no epoch is missing or doubled.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self.on_epoch_saved(trainer, {})

    def on_epoch_saved(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        if trainer.world.rank == 0 and (history := trainer.history):
            keys = [key for each in history for key, x in each.items() if not isinstance(x, list)]
            columns = list(dict.fromkeys(keys))
            rows = [[each.get(key) for key in columns] for each in history]
            try:
                with atomic_write(self.path) as file:
                    file.write(as_csv([columns, *rows]).encode())
            except PermissionError as error:  # on Windows, while a spreadsheet shows the file
                warnings.warn(f"{error.strerror}. Training goes on", stacklevel=2)


class TensorBoard(Callback):
    """Writes each epoch's figures to `folder`, and the loss and the rate `every` so many steps.

    The horizontal axis counts steps. It needs the `tensorboard` extra.
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 10) -> None:
        self.folder, self.every = Path(folder), checked_count("TensorBoard", "every", every, 1)
        self._library = require("tensorboardX", "tensorboard", "Writing for TensorBoard")
        self._writer: Any = None

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.world.rank == 0:  # what a killed run wrote after its checkpoint is struck out
            options = {"purge_step": trainer.steps + 1, "filename_suffix": f".{trainer.steps}"}
            self._writer = self._library.SummaryWriter(str(self.folder), **options)

    def on_batch_end(self, trainer: Trainer) -> None:
        if self._writer and trainer.steps % self.every == 0:
            self._writer.add_scalar("step/loss", trainer.loss, trainer.steps)
            self._writer.add_scalar("step/lr", trainer.lr, trainer.steps)

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        if self._writer:
            for name, value in entry.items():
                if isinstance(value, float):
                    self._writer.add_scalar(name, value, trainer.steps)
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


class Validation(Callback):
    """Adds the figures on held-out data to each entry.

    If it `is_watched`, by a callback that remembers the best figure, the data must not change.
    """

    def __init__(self, loader: DataLoader, objective: Objective, is_watched: bool) -> None:
        self.loader, self.objective, self.is_watched = loader, objective, is_watched

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        arguments = trainer.validated_model, self.loader, trainer.world, trainer.progress
        figures = self.objective.measure(*arguments).as_dict()
        entry |= {f"validation_{name}": value for name, value in figures.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"data": fingerprint(self.loader.dataset)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        found = saved and differences({**saved}, self.state_dict())  # older runs saved nothing
        if found and self.is_watched:
            raise ValueError(f"cannot resume and compare with the best epoch: validation {found}")
        if found:
            warnings.warn(f"earlier epochs were scored otherwise: validation {found}", stacklevel=2)


class Freezing(Callback):
    """Saves what training has frozen, unfrozen or added to the optimiser, so that a resume has it.

    It keeps only the changes, so the caller may still unfreeze a layer before resuming.
    """

    def __init__(self, model: nn.Module, optimizer: optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self._unchanged = self._flags()

    def _flags(self) -> dict[tuple[str, str], bool]:
        parameters = self.model.named_parameters()
        flags = {(name, "requires_grad"): x.requires_grad for name, x in parameters}
        for name, module in self.model.named_modules():
            flags |= {(name, "_is_frozen"): module._is_frozen, (name, "training"): module.training}
        return flags

    def state_dict(self) -> dict[str, Any]:
        changes = {key: x for key, x in self._flags().items() if x != self._unchanged.get(key)}
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        groups = [list(map(names.get, group["params"])) for group in self.optimizer.param_groups]
        return {"changes": changes, "groups": groups}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        members = dict[str, Any]([*self.model.named_parameters(), *self.model.named_modules()])
        for (name, flag), value in saved["changes"].items():
            if self._unchanged.pop((name, flag), None) is not None:
                setattr(members[name], flag, value)
        for names in saved["groups"][len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group({"params": [members[x] for x in names if x in members]})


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
                schedule.step(_figure("ReduceLROnPlateau", entry, self.monitor or usual))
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
        if trainer._resumed and not trainer._is_restored(self):  # it copied the untrained model
            self.ema.model.load_state_dict(trainer.model.state_dict())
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

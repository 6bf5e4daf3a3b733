"""Callback, through which anything can follow or steer training, and early stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from minidl.shapes import checked_count

if TYPE_CHECKING:
    from minidl.training.trainer import Trainer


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


def watched(who: str, entry: Mapping[str, Any], name: str) -> float:
    """The figure called `name` in a history entry."""
    if entry.get(name) is None:
        known = ", ".join(key for key, value in entry.items() if isinstance(value, float))
        fix = " Pass validation= to fit." * (
            name.startswith("val") and "validation_loss" not in entry
        )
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
        if not trainer.history:  # this object may have served an earlier run
            self._forget()

    def on_epoch_end(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        value = watched("EarlyStopping", entry, self.monitor)
        gain = self.best - value if self.mode == "min" else value - self.best
        if gain > self.min_delta:
            self.best, self.best_epoch = value, entry["epoch"]
            self._weights = trainer.validated_model.state_dict() if self.restore_best else {}
        elif entry["epoch"] - self.best_epoch >= self.patience:
            trainer.stop()

    def on_train_end(self, trainer: Trainer) -> None:
        if self.restore_best and self._weights:
            trainer.model.load_state_dict(self._weights)

    def state_dict(self) -> dict[str, Any]:
        best = {"best": self.best, "best_epoch": self.best_epoch, "weights": self._weights}
        return {"monitor": [self.monitor, self.mode], **best}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["monitor"] != [self.monitor, self.mode]:
            raise ValueError(
                f"cannot resume: EarlyStopping watched {' with '.join(saved['monitor'])}"
            )
        self.best, self.best_epoch = saved["best"], saved["best_epoch"]
        self._weights = saved["weights"]

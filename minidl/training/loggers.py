"""Callbacks that write the history down. Only the leader writes."""

import os
from pathlib import Path
from typing import Any

from minidl.extras import require
from minidl.files import as_csv, atomic_write
from minidl.shapes import checked_count
from minidl.training.callbacks import Callback
from minidl.training.trainer import Trainer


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
            with atomic_write(self.path) as file:
                file.write(as_csv([columns, *rows]).encode())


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
            self._writer = self._library.SummaryWriter(
                str(self.folder), purge_step=trainer.steps + 1, filename_suffix=f".{trainer.steps}"
            )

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

"""A run: a built-in model trained on some data, in a folder from which it can be used again."""

import functools
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import data, models, nn, optim, rng
from minidl.data import Dataset, digits, images
from minidl.models.catalog import recipe_for
from minidl.nn import functional as F
from minidl.serialization import load
from minidl.training.checkpoint import Checkpoint
from minidl.training.loop import CHECKPOINT_FILE, MODEL_FILE, Trainer
from minidl.window import Shape

VALIDATION_SHARE = 0.1  # held out when the data has no labelled test part
MOST_CLASSES = 100_000

smoothed_loss = functools.partial(F.cross_entropy, label_smoothing=0.1)


@dataclass(frozen=True)
class Settings:
    """The choices that decide a run's result."""

    model: str
    data: str
    epochs: int
    batch_size: int
    lr: float
    seed: int
    validation: float | None = (
        None  # a share of the training data, to use in place of the test part
    )
    shape: tuple[int, int, int] | None = None

    def load_data(self) -> tuple[Dataset, Dataset, str]:
        """The part to train on, the part that is held out, and which: "test" or "validation"."""
        train, test = data.load(self.data, shape=self.shape)
        if train.labels is None or train.labels.dtype.kind != "i":
            raise ValueError(f"{self.data} has no class labels to train on")
        if self.validation is None and test is not None and test.labels is not None and len(test):
            return train, test, "test"
        return *train.split(self.validation or VALIDATION_SHARE, self.seed), "validation"


@dataclass(frozen=True)
class Run:
    """A trained model and what is known about it.

    `model` is in inference mode. It maps `(N, *input_shape)` images, from 0 to 1, to class scores.
    """

    model: nn.Module
    model_name: str
    input_shape: Shape
    class_names: tuple[str, ...]
    data: str
    history: list[dict[str, Any]]
    _settings: Settings
    _notes: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        """Whether training reached its last epoch."""
        return len(self.history) >= self._settings.epochs

    def held_out(self) -> tuple[Dataset, str]:
        """The data that training did not see, and its name: "test" or "validation"."""
        train, held_out, name = self._settings.load_data()
        if name == "validation" and _fingerprint(train) != self._notes["fingerprint"]:
            raise ValueError(f"{self.data} has changed, so its validation split is not the run's")
        return held_out, name

    def read_image(self, path: str | os.PathLike[str]) -> NDArray[Any]:
        """An image file as uint8 `(H, W)` or `(H, W, C)`. A digit is centred as MNIST's were."""
        channels, height, width = self.input_shape
        if self._notes["preprocessing"] == "digit":
            return digits.read_digit(path, (height, width))
        return images.read_image(path, (channels, height, width))


def load_run(folder: str | os.PathLike[str]) -> Run:
    """The run that `minidl train` left in `folder`, with its model on the active device."""
    folder = Path(folder)
    checkpoint = read_checkpoint(folder)
    if not (checkpoint.position.epoch or checkpoint.position.batch):
        raise ValueError(f"the run in {folder} has not trained yet. Continue it with --resume")
    settings, notes = saved_settings(checkpoint), checkpoint.notes
    shape, names = tuple(notes["input_shape"]), tuple(notes["class_names"])

    random_state = rng.get_rng_state()  # drawing weights that we then replace should leave no trace
    model = models.build(settings.model, shape, len(names))
    rng.set_rng_state(random_state)
    weights = folder / MODEL_FILE
    model.load_state_dict(load(weights) if weights.exists() else checkpoint.weights)
    history = checkpoint.position.history
    return Run(model.eval(), settings.model, shape, names, settings.data, history, settings, notes)


def read_checkpoint(folder: Path) -> Checkpoint:
    """The checkpoint of a run that `minidl train` wrote."""
    if not (folder / CHECKPOINT_FILE).is_file():
        cause = f"it has no {CHECKPOINT_FILE}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a run of `minidl train`: {cause}")
    checkpoint = Checkpoint.read(folder / CHECKPOINT_FILE)
    if "run" not in checkpoint.notes:
        raise ValueError(
            f"{folder} holds your own model, which the command cannot rebuild. "
            f"In Python: model.load_state_dict(minidl.load(folder / {MODEL_FILE!r}))"
        )
    return checkpoint


def saved_settings(checkpoint: Checkpoint) -> Settings:
    """The settings with which a run began."""
    saved = checkpoint.notes["run"]
    return Settings(**{**saved, "shape": saved["shape"] and tuple(saved["shape"])})


def make_trainer(
    settings: Settings,
    train: Dataset,
    held_out: Dataset,
    held_out_name: str,
    out: Path,
    on_epoch: Callable[[dict[str, Any]], None],
) -> Trainer:
    """The recipe: standardised inputs, label smoothing, and AdamW on a one-cycle schedule."""
    class_names = _class_names(train, held_out)
    rng.manual_seed(settings.seed)
    model = models.build(settings.model, train.input_shape, len(class_names))
    model[0].adapt(train)
    augment = recipe_for(settings.model).augment
    loader = data.DataLoader(train, settings.batch_size, shuffle=True, transform=augment)
    optimizer = optim.AdamW(model.parameters(), settings.lr)
    steps = settings.epochs * len(loader)
    schedule = optim.OneCycleLR(optimizer, settings.lr, steps, pct_start=0.2)

    fingerprint = _fingerprint(train)
    source = Path(settings.data)
    where = str(source.resolve()) if source.exists() else settings.data
    return Trainer(
        model,
        loader,
        optimizer,
        settings.epochs,
        smoothed_loss,
        schedule,
        held_out,
        out,
        on_epoch,
        progress=True,
        # The data may move between two sittings, but its content may not change.
        settings={**asdict(settings), "data": fingerprint},
        notes={
            "run": {**asdict(settings), "data": where},
            "fingerprint": fingerprint,
            "held_out": held_out_name,
            "input_shape": train.input_shape,
            "class_names": class_names,
            "preprocessing": "digit" if digits.looks_like_digits(train) else "resize",
        },
    )


def _class_names(train: Dataset, held_out: Dataset) -> tuple[str, ...]:
    count = max(train.num_classes, held_out.num_classes)
    if not 2 <= count <= MOST_CLASSES:
        raise ValueError(
            f"a classifier needs from 2 to {MOST_CLASSES:,} classes, numbered from 0, "
            f"but the labels make {count:,}"
        )
    return train.class_names or tuple(map(str, range(count)))


def _fingerprint(dataset: Dataset) -> str:
    checksum = zlib.crc32(np.ascontiguousarray(dataset.images).data)
    checksum = zlib.crc32(np.ascontiguousarray(dataset.labels).data, checksum)
    return f"{len(dataset)} images with checksum {checksum:08x}"

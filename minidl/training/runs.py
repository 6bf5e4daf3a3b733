"""A run: a built-in model trained on some data, in a folder from which it can be used again."""

import functools
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from minidl import data, models, nn, optim, rng
from minidl.compiler.compiled import as_asked
from minidl.data import Dataset, digits, images
from minidl.data.catalog import CATALOG
from minidl.models.catalog import recipe_for
from minidl.nn import functional as F
from minidl.serialization import load
from minidl.shapes import Shape
from minidl.training.checkpoint import Checkpoint
from minidl.training.distributed import World
from minidl.training.evaluation import predict
from minidl.training.folder import CHECKPOINT_FILE, MODEL_FILE
from minidl.training.loop import Trainer
from minidl.training.resuming import fingerprint
from minidl.training.saving import Saver

VALIDATION_FRACTION = 0.1  # held out when the data has no labelled test part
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
    validation: float | None = None  # a fraction of the training data, in place of the test part
    shape: tuple[int, int, int] | None = None

    def load_data(self) -> tuple[Dataset, Dataset, str]:
        """The part to train on, the part that is held out, and which: "test" or "validation"."""
        train, test = data.load(self.data, shape=self.shape)
        if train.labels is None or train.labels.dtype.kind != "i":
            raise ValueError(f"{self.data} has no class labels to train on")
        if self.validation is None and test is not None and test.labels is not None and len(test):
            return train, test, "test"
        return *train.split(self.validation or VALIDATION_FRACTION, self.seed), "validation"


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

    @property
    def held_out_name(self) -> str:
        """What the "validation" figures in `history` were measured on: "test" or "validation"."""
        return str(self._notes["held_out"])

    def probabilities(self, dataset: Dataset) -> NDArray[Any]:
        """Each image's probability of each class, `(N, classes)`."""
        if dataset.input_shape != self.input_shape:
            raise ValueError(
                f"the model takes images of (channels, height, width) {self.input_shape}, "
                f"but the data has {dataset.input_shape}"
            )
        return F.softmax(predict(self.model, dataset)).numpy()

    def held_out(self) -> tuple[Dataset, str]:
        """The data that training did not see, and its name: "test" or "validation"."""
        train, held_out, name = self._settings.load_data()
        if name == "validation" and fingerprint(train) != self._notes["fingerprint"]:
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
    if not checkpoint.position.has_trained:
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
    world: World,
    compile: bool = True,
) -> Trainer:
    """The recipe: standardised inputs, label smoothing, and AdamW on a one-cycle schedule."""
    class_names = _class_names(train, held_out)
    rng.manual_seed(settings.seed)
    model = models.build(settings.model, train.input_shape, len(class_names))
    model[0].adapt(train)
    model = as_asked("train", model, compile)
    augment = recipe_for(settings.model).augment
    loader = data.DataLoader(train, settings.batch_size, shuffle=True, transform=augment)
    optimizer = optim.AdamW(model.parameters(), settings.lr)
    steps = settings.epochs * len(loader)
    schedule = optim.OneCycleLR(optimizer, settings.lr, steps, pct_start=0.2)

    content = fingerprint(train)
    is_name = settings.data in ("sample", *CATALOG)
    where = settings.data if is_name else str(Path(settings.data).expanduser().resolve())
    notes = {
        "run": {**asdict(settings), "data": where},
        "fingerprint": content,
        "held_out": held_out_name,
        "input_shape": train.input_shape,
        "class_names": class_names,
        "preprocessing": "digit" if digits.looks_like_digits(train) else "resize",
    }
    # The data may move between two sittings, but its content may not change.
    saver = Saver(model, optimizer, schedule, world, {**asdict(settings), "data": content}, notes)
    return Trainer(
        model, loader, optimizer, settings.epochs, smoothed_loss, schedule, held_out, world, saver
    )


def _class_names(train: Dataset, held_out: Dataset) -> tuple[str, ...]:
    count = max(train.num_classes, held_out.num_classes)
    if not 2 <= count <= MOST_CLASSES:
        raise ValueError(
            f"a classifier needs from 2 to {MOST_CLASSES:,} classes, numbered from 0, "
            f"but the labels make {count:,}"
        )
    return train.class_names or tuple(map(str, range(count)))

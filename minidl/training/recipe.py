"""What `minidl train` does: its settings, and the call of `fit` that they make."""

import dataclasses
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minidl import models, nn, optim
from minidl._support.files import printable
from minidl.core import rng
from minidl.core.tensor import Tensor
from minidl.data import Augment, DataLoader, Dataset, digits
from minidl.data.catalog import CATALOG
from minidl.data.files import files_under, kind_of, size_limit
from minidl.data.layout import Options
from minidl.data.sources import Source, read
from minidl.models.catalog import is_custom, recipe_for
from minidl.models.pretrained import IMAGENET_SHAPE, resnet_classifier
from minidl.nn import functional as F
from minidl.nn.serialization import load
from minidl.training.callbacks import EarlyStopping
from minidl.training.checkpoints import RunFolder, fingerprint
from minidl.training.distributed import World
from minidl.training.fitting import fit, predict
from minidl.training.metrics import scores_in
from minidl.training.progress import is_terminal
from minidl.training.trainer import Callback

VALIDATION_FRACTION = 0.1  # held out when the data has no labelled test part
MOST_CLASSES = 100_000
READING = "shape", "layout", "resize", "pixel_range", "label_column", "channel_order"
SAMPLE_EPOCHS, FOR_DIGITS = 12, Augment(shift=1.5, rotate=8, scale=0.1)
FROZEN_LR = 0.01  # one layer alone can take large steps


def smoothed_loss(output: Any, labels: Tensor) -> Tensor:
    """Cross-entropy with label smoothing."""
    return F.cross_entropy(scores_in(output), labels, label_smoothing=0.1)


@dataclass(frozen=True)
class Settings:
    """The choices that decide a run's result. A run that lacks one of the later ones has None."""

    model: str
    data: str
    epochs: int
    batch_size: int
    lr: float
    seed: int
    validation: float | None = None  # a fraction of the training data, in place of the test part
    shape: tuple[int, int, int] | None = None
    weights: str | None = None
    freeze: bool | None = None
    patience: int | None = None
    shift: float | None = None
    rotate: float | None = None
    scale: float | None = None
    flip: bool | None = None
    crop: float | None = None
    jitter: float | None = None
    augment: bool | None = None
    layout: str | None = None
    resize: str | None = None
    pixel_range: tuple[float, float] | None = None
    label_column: int | str | None = None
    channel_order: str | None = None
    edition: int | None = None  # of the defaults that no other setting shows

    @classmethod
    def with_defaults(cls, **given: Any) -> "Settings":
        """A new run's."""
        recipe = recipe_for(given.get("model", "small"))
        lr = FROZEN_LR if given.get("freeze") else recipe.lr
        base = cls("small", "sample", recipe.epochs, recipe.batch_size, lr, seed=0, edition=2)
        settings = dataclasses.replace(base, **given)
        if (settings.model, settings.data) == ("small", "sample") and "epochs" not in given:
            return dataclasses.replace(settings, epochs=SAMPLE_EPOCHS)
        return settings

    def load_data(self, notes: dict[str, Any] | None = None) -> "Job":
        """The data, read as a run's `notes` say that it was before, and split."""
        options = Options(size_limit(), **{name: getattr(self, name) for name in READING})
        if notes is not None:
            options = stored_options(notes, options)
        elif self.model == "resnet18" and _holds_images(self.data):  # as ImageNet's were prepared
            options.shape, options.resize = self.shape or IMAGENET_SHAPE, self.resize or "crop"
        source = read(self.data, options)
        train, test = source.train, source.test
        if train.labels is None:
            raise ValueError(f"{self.data} has no class labels to train on")
        if train.labels.dtype.kind != "i" or train.labels.ndim > 1:
            raise ValueError(
                f"{self.data} has masks or numbers, and no class labels. The command trains "
                "classifiers: for these, use minidl.data.load and minidl.fit"
            )
        if test is not None and (test.labels is None or not len(test)):
            test = None
        if self.edition:
            train, test = _renumbered(train, test)
        # Stopping early chooses among epochs, which the test part must have no say in.
        if self.validation is None and self.patience is None and test is not None:
            return Job(self, source, train, test, "test")
        parts = train.split(self.validation or VALIDATION_FRACTION, self.seed)
        return Job(self, source, *parts, "validation")

    def augmentation(self, train: Dataset) -> Augment | None:
        """The flags for it, or else the model's own."""
        names = [field.name for field in dataclasses.fields(Augment)]
        given = {name: x for name in names if (x := getattr(self, name, None)) is not None}
        if self.augment is False:
            return None
        if given:
            return Augment(**given)
        # Other people's handwriting varies more than MNIST's. A short run cannot learn that.
        is_for_digits = self.edition and self.epochs >= 3 and digits.looks_like_digits(train)
        return recipe_for(self.model).augment or (FOR_DIGITS if is_for_digits else None)


@dataclass
class Job:
    """A run's settings with its data."""

    settings: Settings
    source: Source
    train: Dataset
    held_out: Dataset
    held_out_name: str

    def run(
        self, out: Path, resumes: bool, report: Callback, world: World, compile: bool | str
    ) -> list[dict[str, Any]]:
        """Train with label smoothing, and AdamW on a one-cycle schedule."""
        settings, classes = self.settings, self._class_names()
        rng.manual_seed(settings.seed)
        model = self._model(len(classes), loads_weights=not resumes and world.rank == 0)
        augment = settings.augmentation(self.train)
        loader = DataLoader(self.train, settings.batch_size, shuffle=True, transform=augment)
        optimizer = optim.AdamW(model.parameters(), settings.lr)
        steps = settings.epochs * len(loader)
        stopping = [] if settings.patience is None else [EarlyStopping(patience=settings.patience)]
        return fit(
            model,
            loader,
            optimizer,
            epochs=settings.epochs,
            loss=smoothed_loss,
            schedule=optim.OneCycleLR(optimizer, settings.lr, steps, pct_start=0.2),
            validation=DataLoader(self.held_out, max(settings.batch_size, 128)),
            callbacks=[*stopping, report],
            out=self._folder(out, classes),
            resume=resumes,
            progress=is_terminal(),
            world=world,
            compile=compile,
        )

    def _class_names(self) -> tuple[str, ...]:
        count = max(self.train.num_classes, self.held_out.num_classes)
        if not 2 <= count <= MOST_CLASSES:
            raise ValueError(
                f"a classifier needs from 2 to {MOST_CLASSES:,} classes, numbered from 0, "
                f"but the labels make {count:,}"
            )
        return tuple(map(printable, self.train.class_names or map(str, range(count))))

    def _model(self, classes: int, loads_weights: bool) -> nn.Module:
        """Only the leader of a new run needs `weights`. The others get theirs from elsewhere."""
        settings, shape = self.settings, self.train.input_shape
        weights = settings.weights if loads_weights else None
        if settings.model == "resnet18":
            model, weights = resnet_classifier(shape, classes, weights), None
        else:
            model = models.build(settings.model, shape, classes)
        if is_custom(settings.model):
            self._check_scores(model, classes)
        elif settings.model in models.MODELS:
            model[0].adapt(self.train)
        if weights is not None:
            model.load_state_dict(load(weights))
        if settings.freeze:
            if settings.weights is None:
                raise ValueError("--freeze keeps pretrained weights as they are: give --weights")
            holders = [x for x in model.freeze().modules() if x.parameters() and not x.children()]
            holders[-1].unfreeze()
        return model

    def _check_scores(self, model: nn.Module, classes: int) -> None:
        sample = self.train.subset([0, 0])
        found = np.shape(scores_in(predict(model, sample, compile=False)))
        if found != (2, classes):
            raise ValueError(
                f"{self.settings.model} must give scores (N, {classes}) for images "
                f"{sample.input_shape}, but for N = 2 gave {found}. If it has the arguments "
                "input_shape and classes, it is told both"
            )

    def _folder(self, out: Path, classes: Sequence[str]) -> RunFolder:
        settings, content = asdict(self.settings), fingerprint(self.train)
        source = self.settings.data
        is_name = source in ("sample", *CATALOG)
        notes = {
            "run": {
                **settings,
                "data": source if is_name else str(Path(source).expanduser().resolve()),
            },
            "fingerprint": content,
            "held_out": self.held_out_name,
            "input_shape": self.train.input_shape,
            "class_names": classes,
            "preprocessing": "digit" if digits.looks_like_digits(self.train) else "resize",
            "reading": {name: getattr(self.source.options, name) for name in READING},
        }
        # The data and the model's file may move between two sittings.
        name = self.settings.model.rpartition(":")[2]
        return RunFolder(out, {**settings, "data": content, "model": name, "layout": None}, notes)


def stored_options(notes: dict[str, Any], options: Options) -> Options:
    """`options`, with the size, the resizing and the scale that a run's images were read with."""
    stored = notes.get("reading", {})
    bounds = stored.get("pixel_range")
    return dataclasses.replace(
        options,
        shape=tuple(notes["input_shape"]),
        resize=stored.get("resize") or "stretch",
        pixel_range=options.pixel_range or (bounds and tuple(bounds)),
        channel_order=options.channel_order or stored.get("channel_order", "last"),
    )


def _holds_images(source: str) -> bool:
    path = Path(source).expanduser()
    files = files_under(path) if path.is_dir() else [path] if path.is_file() else []
    return any(kind_of(file) in ("image", "zip", "tar", "parquet") for file in files[:1000])


def _renumbered(train: Dataset, test: Dataset | None) -> tuple[Dataset, Dataset | None]:
    """Labels such as 10001 and 20002 are names. As numbers they would make thousands of classes."""
    parts = [part for part in (train, test) if part is not None]
    used = np.unique(np.concatenate([np.asarray(part.labels) for part in parts]))
    if train.class_names is not None or used[-1] < max(2 * len(used), 100):
        return train, test
    names = [str(label) for label in used]
    new = [
        Dataset(x.images, np.searchsorted(used, np.asarray(x.labels)), names, files=x.files)
        for x in parts
    ]
    return new[0], None if test is None else new[1]

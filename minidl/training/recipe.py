"""What `minidl train` does: its settings, and the call of `fit` that they make."""

import functools
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from minidl import nn, optim
from minidl._support.files import printable
from minidl.compiler.compiled import as_asked
from minidl.core import Shape, Tensor, ceil_div, rng
from minidl.data import Augment, BalancedSampler, DataLoader, Dataset, digits
from minidl.data.catalog import CATALOG
from minidl.data.files import files_under, kind_of
from minidl.data.layout import Options, first_few
from minidl.data.sources import Source, read
from minidl.models import MODELS, Standardize
from minidl.models.catalog import LARGE_MODELS, is_custom, recipe_for
from minidl.models.pretrained import IMAGENET_SHAPE, photograph_shape, with_preprocessing
from minidl.nn import functional as F
from minidl.nn.normalization import BatchNorm
from minidl.training.callbacks import CSVLogger, EarlyStopping, Validation
from minidl.training.checkpoints import HISTORY_FILE, Checkpoint, RunFolder, fingerprint
from minidl.training.distributed import World
from minidl.training.fitting import fit, predict
from minidl.training.metrics import scores_in
from minidl.training.objective import Loss, Objective
from minidl.training.progress import is_terminal
from minidl.training.trainer import Callback
from minidl.training.transfer import FITTING, NeverWorse, Start, Structure

EDITION = 3  # 2 added names for large labels, and augmented digits; 3 added all of transfer.py
VALIDATION_FRACTION = 0.1
MOST_CLASSES, MOST_SCORES = 100_000, 2**22  # the second, in memory at a time
READING = *FITTING, "layout", "pixel_range", "label_column", "channel_order"
SAMPLE_EPOCHS, FOR_DIGITS = 12, Augment(shift=1.5, rotate=8, scale=0.1)
# From pretrained weights: the last layer's peak rate, and how many images to see over all epochs
FROZEN_LR, TUNING_LR, TRANSFER_IMAGES, TRANSFER_BATCH, TRANSFER_EPOCHS = 0.002, 0.001, 4000, 32, 5


def smoothed_loss(output: Any, labels: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy with label smoothing."""
    return F.cross_entropy(scores_in(output), labels, label_smoothing=0.1, reduction=reduction)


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
    balance: bool | None = None
    interpolation: str | None = None
    crop_fraction: float | None = None
    split_seed: int | None = None
    stratify: bool | None = None
    validates_on_test: bool | None = None  # since the first weights were trained on all the rest
    adds_preprocessing: bool | None = None  # to a user's own model

    @classmethod
    def with_defaults(cls, given: dict[str, Any], start: Start | None) -> "Settings":
        """A new run's: the flags that were `given`, over what suits the weights and the model."""
        if given.get("freeze") and start is None:
            raise ValueError("--freeze keeps pretrained weights as they are: give --weights")
        given = (start.settings() if start else {}) | given
        if start and "run" in start.notes and "model" not in given:
            raise ValueError(
                f"{given['weights']} is a run of a model of your own, and a run's folder never "
                "makes minidl import code. If you trust that code, name it again with --model"
            )
        model, data = given.get("model", "small"), given.get("data", "sample")
        recipe = recipe_for(model)
        epochs = SAMPLE_EPOCHS if (model, data) == ("small", "sample") else recipe.epochs
        base = cls(model, data, epochs, recipe.batch_size, recipe.lr, seed=0, edition=EDITION)
        chosen: dict[str, Any] = {"split_seed": given.get("seed", 0), "stratify": True}
        reading = {"shape": IMAGENET_SHAPE, "resize": "crop"} if model in LARGE_MODELS else {}
        if start:
            reading = start.reading() or reading
            chosen["lr"] = FROZEN_LR if given.get("freeze") else TUNING_LR
            chosen |= {"epochs": TRANSFER_EPOCHS, "batch_size": TRANSFER_BATCH}
            chosen["adds_preprocessing"] = is_custom(model) and bool(start.statistics())
        if reading and _holds_images(data):
            chosen |= reading | {"shape": tuple(reading["shape"])}
        if given.get("resize", "crop") != "crop":
            chosen["crop_fraction"] = None
        return replace(base, **chosen | given)

    @property
    def transfers(self) -> bool:
        """Whether the run builds on `weights` with transfer.py. Older runs only loaded them."""
        return self.weights is not None and (self.edition or 1) >= 3

    def network(self, shape: Shape, classes: int, maker: Any = None) -> nn.Module:
        """A new model. `maker` stands in for the name of a user's own."""
        make = recipe_for(maker or self.model).network
        if self.adds_preprocessing:
            return with_preprocessing(make(photograph_shape(shape), classes))
        return cast(nn.Module, make(shape, classes))

    def load_data(self, notes: dict[str, Any] | None = None) -> "Job":
        """The data, read as a run's `notes` say that it was before, and split."""
        options = Options(**{name: getattr(self, name) for name in READING})
        return self.split(read(self.data, stored_options(notes, options) if notes else options))

    def split(self, source: Source) -> "Job":
        """Decide which images are trained on, which judge each epoch, and which the result."""
        labels, is_current = source.train.labels, (self.edition or 1) >= 3
        if labels is None:
            cause = f"{self.data} has no class labels to train on"
            raise ValueError(". ".join([cause, *source.options.warnings]))
        if labels.dtype.kind != "i" or labels.ndim > 1:
            raise ValueError(
                f"{self.data} has masks or numbers, and no class labels. The command trains "
                "classifiers: for these, use minidl.data.load and minidl.fit"
            )
        others = dict(list(source.parts.items())[1:]) if is_current else {"test": source.test}
        parts = {name: x for name, x in others.items() if x and x.labels is not None}
        parts["train"] = source.train
        parts = _renumbered(parts) if self.edition else parts
        train, validation, test = parts["train"], parts.get("validation"), parts.get("test")
        if self.validation is None and validation:
            return Job(self, source, train, validation, "validation", test)
        if test and self.validates_on_test:
            return Job(self, source, train, test, "validation")
        # In a choice among epochs, the test part must have no say.
        if test and not (self.validation or self.patience or self.transfers):
            return Job(self, source, train, test, "test")
        seed = self.seed if self.split_seed is None else self.split_seed
        stratify = bool(self.stratify) and len(np.unique(labels)) < len(train)
        fraction = self.validation or VALIDATION_FRACTION
        rest, held_out = train.split(fraction, seed, stratify=stratify)
        test = test if is_current and self.validation is None else None
        return Job(self, source, rest, held_out, "validation", test, split_from=train)

    def augmentation(self, train: Dataset) -> Augment | None:
        """The flags for it, or else the model's own."""
        names = [field.name for field in fields(Augment)]
        given = {name: x for name in names if (x := getattr(self, name, None)) is not None}
        if given and self.augment is not False:
            return Augment(**given)
        if self.augment is False or (self.transfers and self.freeze):  # features are computed once
            return None
        # Other people's handwriting varies more than MNIST's. A short run cannot learn that.
        is_for_digits = self.edition and self.epochs >= 3 and digits.looks_like_digits(train)
        return recipe_for(self.model).augment or (FOR_DIGITS if is_for_digits else None)


@dataclass
class Job:
    """A run's settings with its data. `held_out` is scored after each epoch, and `test` once."""

    settings: Settings
    source: Source
    train: Dataset
    held_out: Dataset
    held_out_name: str
    test: Dataset | None = None
    split_from: Dataset | None = None  # the training part, if `held_out` was taken from it
    start: Start | None = None

    @classmethod
    def new(cls, given: dict[str, Any], world: World) -> "Job":
        """That of a new run, with these flags."""
        start = world.on_leader(Start.read, given["weights"]) if "weights" in given else None
        job = Settings.with_defaults(given, start).load_data()
        if start is None:
            return job
        trained_on = start.notes.get("fingerprint")
        if job.test and job.split_from and fingerprint(job.split_from) == trained_on:
            job = replace(job.settings, validates_on_test=True).split(job.source)
            job.source.options.warnings.append(
                "the test part serves for validation, as the weights were trained on all the rest"
            )
        if not (job.settings.freeze or "epochs" in given):
            job.settings = replace(job.settings, epochs=_epochs_for(job.train))
        job.start = start
        return job

    def run(
        self, out: Path, resumed: Checkpoint | None, report: Callback, **options: Any
    ) -> dict[str, Any]:
        """Train, or go on from `resumed`. `options` are the `world` and `compile` of `fit`.

        Returns the history's entry for the weights that it keeps, with the "test_accuracy" of
        those, and the "epochs" and "seconds" of the whole run.
        """
        say = functools.partial(options["world"].print, file=sys.stderr)
        settings, classes, began = self.settings, self._class_names(), time.perf_counter()
        folder = self._folder(out, classes)
        rng.manual_seed(settings.seed)
        structure = self._new_model(len(classes))
        model, layer = structure.model, structure.last_layer
        is_untrained = self.start is not None and not self.start.load_into(structure, classes)
        if is_untrained:
            say("The weights are for other classes: the last layer starts fresh")
        if resumed:
            resumed.check_settings(folder.settings or {})
            model.load_state_dict(resumed.weights)

        # The last layer can learn from features that are computed once: for the whole run if the
        # rest is frozen, and otherwise before it, so that its first errors do not spoil the rest.
        train, held_out, step, scorer = self.train, self.held_out, None, model
        augment = settings.augmentation(train)
        flip = augment.flip if augment else False
        images = len(train) + len(held_out)
        can_keep = settings.transfers and structure.can_keep_features(images, flip)
        if can_keep and settings.freeze and augment in (None, Augment(flip=flip)):
            train = _repeated(structure.features_of(train, flip))
            held_out = structure.features_of(held_out)
            augment, step, scorer = None, functools.partial(_step_on_features, layer), layer
        elif can_keep and is_untrained and not settings.freeze:
            loader = self._loader(_repeated(structure.features_of(train)))
            adam, is_untrained = optim.AdamW(layer.parameters(), FROZEN_LR), False
            _fit_one_cycle(layer, loader, adam, TRANSFER_EPOCHS, progress=False, compile=False)
        elif settings.transfers and settings.freeze:
            cause = "the images are augmented" if can_keep else "their results cannot be kept"
            say(f"The frozen layers run in every epoch, as {cause}")
        preparing = time.perf_counter() - began if settings.transfers else 0

        groups: list[Any] = model.parameters()
        if settings.transfers and not settings.freeze:
            # MobileNet collapses if its first layers move fast, and a user's model may hold one.
            is_delicate = settings.model == "mobilenetv3_small" or is_custom(settings.model)
            groups = structure.groups(settings.lr, settings.lr / (100 if is_delicate else 10))
        validation, stopping = self._judges(held_out, step, is_untrained)
        callbacks = [x for x in (validation, stopping, CSVLogger(out / HISTORY_FILE), report) if x]
        options |= {"out": folder, "resume": resumed is not None, "progress": is_terminal()}
        options["callbacks"] = callbacks
        loader, adam = self._loader(train, augment), optim.AdamW(groups, settings.lr)
        history = _fit_one_cycle(model, loader, adam, settings.epochs, step, **options)
        entries = [getattr(stopping, "start", {}), *history]
        kept: dict[str, Any] = entries[stopping.best_epoch if stopping else -1]
        seconds = preparing + sum(entry["seconds"] for entry in history)

        scorer, final = (model, self.test) if self.test else (scorer, held_out)
        blocks = scores_in_blocks(scorer, final, len(classes), compile=False)
        predictions = np.concatenate([scores.argmax(axis=1) for scores in blocks])
        if options["world"].rank == 0:
            warn_of_unpredicted(final.labels, predictions, classes, settings)
        accuracy = float((predictions == final.labels).mean()) if self.test else None
        return kept | {"test_accuracy": accuracy, "epochs": len(history), "seconds": seconds}

    def _loader(self, data: Dataset, augment: Augment | None = None) -> DataLoader:
        sampler = BalancedSampler(data) if self.settings.balance else None
        size = self.settings.batch_size
        return DataLoader(data, size, shuffle=sampler is None, transform=augment, sampler=sampler)

    def _judges(
        self, data: Dataset, step: Any, is_untrained: bool
    ) -> tuple[Validation, EarlyStopping | None]:
        """The callback that scores each epoch, and the one that chooses among them, if any does."""
        settings, kind = self.settings, "balanced_" if self.settings.balance else ""
        metrics = _balanced_metrics(np.asarray(data.labels)) if settings.balance else None
        objective = Objective("train", F.cross_entropy if step else smoothed_loss, step, metrics)
        loader = DataLoader(data, max(settings.batch_size, 0 if settings.transfers else 128))
        validation = Validation(loader, objective, bool(settings.patience or settings.transfers))
        if settings.transfers:
            patience = settings.patience or settings.epochs + 1
            prefers_last = not (settings.patience or settings.freeze)
            return validation, NeverWorse(validation, patience, kind, is_untrained, prefers_last)
        if settings.patience:
            return validation, EarlyStopping(f"validation_{kind}loss", settings.patience)
        return validation, None

    def _class_names(self) -> tuple[str, ...]:
        count = max(part.num_classes for part in (self.train, self.held_out, self.test) if part)
        if not 2 <= count <= MOST_CLASSES:
            raise ValueError(
                f"a classifier needs from 2 to {MOST_CLASSES:,} classes, numbered from 0, "
                f"but the labels make {count:,}"
            )
        return tuple(map(printable, self.train.class_names or map(str, range(count))))

    def _new_model(self, classes: int) -> Structure:
        """The model, with the statistics of its input, and frozen as far as it is to be."""
        settings, shape = self.settings, self.train.input_shape
        model: Any = settings.network(shape, classes)
        if settings.model in MODELS:
            model[0].adapt(self.train)
        if settings.adds_preprocessing:  # to see whether the user's model standardises by itself
            model[1] = Standardize(3)
        structure = Structure(model, shape)
        if structure.scores_shape != (2, classes):
            raise ValueError(
                f"{settings.model} must give scores (N, {classes}) for images {shape}, but for "
                f"N = 2 gave {structure.scores_shape}. If it has the arguments input_shape and "
                "classes, it is told both"
            )
        needs_statistics = settings.adds_preprocessing and not structure.standardizes
        if self.start and (needs_statistics or settings.model in LARGE_MODELS):
            model[1].load_state_dict(self.start.statistics(), strict=False)  # if there are any

        if settings.freeze:
            holders = [x for x in model.freeze().modules() if not x.children() and x.parameters()]
            (structure.last_layer if settings.transfers else holders[-1]).unfreeze()
        elif settings.transfers:  # a few small batches would spoil BatchNorm's statistics
            for module in model.modules():
                if isinstance(module, BatchNorm):
                    module.freeze()
        return structure

    def _folder(self, out: Path, classes: Sequence[str]) -> RunFolder:
        settings, content = asdict(self.settings), fingerprint(self.train)
        source = self.settings.data
        if source not in ("sample", *CATALOG):
            source = str(Path(source).expanduser().resolve())
        notes = {
            "run": settings | {"data": source},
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
    return replace(
        options,
        shape=tuple(notes["input_shape"]),
        resize=stored.get("resize") or "stretch",
        pixel_range=options.pixel_range or (bounds and tuple(bounds)),
        channel_order=options.channel_order or stored.get("channel_order", "last"),
        interpolation=stored.get("interpolation"),
        crop_fraction=stored.get("crop_fraction"),
    )


def scores_in_blocks(
    model: nn.Module, data: Dataset, classes: int, compile: bool | str = "auto"
) -> Iterator[NDArray[Any]]:
    """The scores `(rows, classes)` for one stretch of `data` after another, which bounds memory."""
    model, rows = as_asked("predict", model, compile), 128 * ceil_div(MOST_SCORES, 128 * classes)
    for first in range(0, len(data), rows):
        yield scores_in(predict(model, data.subset(slice(first, first + rows)), compile=False))


def warn_of_unpredicted(
    labels: Any, predictions: NDArray[Any], names: Sequence[str], settings: Settings
) -> None:
    """An accuracy can be high although the model ignores a rare class."""
    if missed := [names[label] for label in np.setdiff1d(labels, predictions)]:
        advice = "" if settings.balance else ". If a class is rare, train with --balance"
        message = f"the model never predicts {first_few(missed)}, which the accuracy may hide"
        warnings.warn(message + advice, stacklevel=2)


def _balanced_metrics(all_labels: NDArray[Any]) -> dict[str, Loss]:
    """The loss and the accuracy as they would be if all classes were equally common."""
    counts = np.bincount(all_labels)
    weights = len(all_labels) / np.count_nonzero(counts) / np.maximum(counts, 1)

    def mean(values: Tensor, labels: Tensor) -> Tensor:
        return (values * Tensor(weights, "float32")[labels]).mean()

    return {
        "balanced_loss": lambda y, labels: mean(smoothed_loss(y, labels, "none"), labels),
        "balanced_accuracy": lambda y, labels: mean(scores_in(y).argmax(1) == labels, labels),
    }


def _fit_one_cycle(
    model: nn.Module, loader: DataLoader, adam: Any, epochs: int, step: Any = None, **options: Any
) -> list[dict[str, Any]]:
    """`fit` with label smoothing, and a schedule that peaks at the rates which `adam` has now."""
    peaks = [group["lr"] for group in adam.param_groups]
    schedule = optim.OneCycleLR(adam, peaks, epochs * len(loader), pct_start=0.2)
    options |= {"step": step} if step else {"loss": smoothed_loss}
    return fit(model, loader, adam, epochs=epochs, schedule=schedule, **options)


def _step_on_features(last_layer: nn.Module, _: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    scores = last_layer(batch[0])
    return smoothed_loss(scores, batch[1]), scores


def _epochs_for(train: Dataset) -> int:
    """From pretrained weights. Little data needs more epochs for the same number of steps."""
    return min(max(round(TRANSFER_IMAGES / len(train)), TRANSFER_EPOCHS), 30)


def _repeated(features: Dataset) -> Dataset:
    """Few features, several times over. More epochs would spend their time on checkpoints."""
    times = max(round(TRANSFER_IMAGES / TRANSFER_EPOCHS / len(features)), 1)
    return features.subset(np.tile(np.arange(len(features)), times)) if times > 1 else features


def _holds_images(source: str) -> bool:
    path = Path(source).expanduser()
    files = files_under(path) if path.is_dir() else [path] if path.is_file() else []
    return any(kind_of(file) in ("image", "zip", "tar", "parquet") for file in files[:1000])


def _renumbered(parts: dict[str, Dataset]) -> dict[str, Dataset]:
    """Labels such as 10001 and 20002 are names. As numbers they would make thousands of classes."""
    used = np.unique(np.concatenate([np.asarray(part.labels) for part in parts.values()]))
    if parts["train"].class_names is not None or used[-1] < max(2 * len(used), 100):
        return parts
    names = [str(label) for label in used]
    return {
        name: Dataset(x.images, np.searchsorted(used, np.asarray(x.labels)), names, files=x.files)
        for name, x in parts.items()
    }

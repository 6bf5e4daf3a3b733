"""What `minidl train --weights` adds: where a run starts, and how it builds on that."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from minidl import nn
from minidl.core import Shape, Tensor, functions, no_grad
from minidl.data import DataLoader, Dataset
from minidl.data.files import size_limit
from minidl.models.catalog import BUILT_IN, LARGE_MODELS
from minidl.models.networks import Standardize
from minidl.models.pretrained import MODEL_FILE, Weights, read_weights
from minidl.nn import functional as F
from minidl.nn.normalization import BatchNorm
from minidl.training.callbacks import EarlyStopping, Validation
from minidl.training.checkpoints import CHECKPOINT_FILE, Checkpoint, RunFolder
from minidl.training.metrics import scores_in
from minidl.training.objective import running
from minidl.training.trainer import Trainer

FITTING = "shape", "resize", "interpolation", "crop_fraction"  # of an image file to a model
MIRROR_AXES: dict[bool | str, list[Shape]] = {False: [], True: [(3,)], "horizontal": [(3,)]}
MIRROR_AXES |= {"vertical": [(2,)], "both": [(3,), (2,), (2, 3)]}
FEATURE_BATCH = 16  # large images are fastest in small batches, which stay in the processor's cache


class Structure:
    """What one call, on a black and a white image, shows of a `model`.

    `last_layer` is the last with weights that ran, BatchNorm aside. Its input is the features.
    """

    def __init__(self, model: nn.Module, input_shape: Shape) -> None:
        calls: list[Any] = []  # (layer, its arguments, its result)
        with contextlib.ExitStack() as hooks, running(model, training=False), no_grad():
            for x in model.modules():
                if not x.children() and x.parameters() and not isinstance(x, BatchNorm):
                    hooks.enter_context(x.register_forward_hook(lambda *call: calls.append(call)))
            scores = scores_in(model(Tensor([np.zeros(input_shape), np.ones(input_shape)], "f4")))
        self.model, self.scores_shape = model, np.shape(scores)
        self._layers = [layer for layer, _, _ in calls]
        last_call: Any = calls[-1] if calls else (model, (), None)
        self.last_layer, inputs, result = last_call
        # A first layer that gets no zeros for a black image stands behind some preprocessing.
        self.standardizes = any(x[0].any() for call in calls[:1] for x in call[1][:1])

        runs_once = sum(call[0] is self.last_layer for call in calls) == len(inputs) == 1
        is_alike = runs_once and isinstance(result, Tensor) and result.shape == self.scores_shape
        # A log_softmax at the end changes neither the loss nor the answers.
        forms = (result, F.log_softmax(result)) if is_alike else ()
        gives_scores = any((x == scores).all() for x in forms)
        self.feature_bytes = inputs[0].data.nbytes // 2 if gives_scores else 0  # for one image

    def groups(self, lr: float, first_lr: float) -> list[dict[str, Any]]:
        """An optimiser's groups, whose rates fall evenly from the last layer to the first.

        Early layers suit any images, and all later ones rely on them.
        """
        rates = np.geomspace(lr, first_lr, len(self._layers)).tolist()
        rate_of: dict[Tensor, float] = {}
        for layer, rate in zip(self._layers[::-1], rates, strict=True):
            rate_of |= dict.fromkeys(layer.parameters(), rate)
        groups: dict[float, list[Tensor]] = {}
        for parameter in self.model.parameters():
            groups.setdefault(rate_of.get(parameter, lr), []).append(parameter)
        return [{"params": groups[x], "lr": x} for x in sorted(groups, reverse=True)]

    def can_keep_features(self, images: int, flip: bool | str) -> bool:
        """Whether so many images' features can stand in for them, and fit in memory."""
        return 0 < self.feature_bytes * images * (1 + len(MIRROR_AXES[flip])) <= size_limit()

    def features_of(self, data: Dataset, flip: bool | str = False) -> Dataset:
        """`data` with features in the place of its images, and those of their mirror images too."""
        found: list[Any] = []
        labels = []
        hook = self.last_layer.register_forward_pre_hook(lambda _, x: found.append(x[0].numpy()))
        with hook, running(self.model, training=False), no_grad():
            for images, y in DataLoader(data, FEATURE_BATCH):
                for axes in [(), *MIRROR_AXES[flip]]:
                    self.model(functions.flip(images, axes) if axes else images)
                    labels.append(y.numpy())
        return Dataset(np.concatenate(found), np.concatenate(labels))


@dataclass
class Start:
    """The `weights` that `--weights` names, and the `notes` of the run that made them, if any."""

    weights: Weights
    notes: dict[str, Any]

    @classmethod
    def read(cls, source: str) -> Self:
        """From a run's folder or one of its files, or else as `read_weights` does."""
        path = Path(source).expanduser()
        folder = RunFolder(path.parent if path.name in (MODEL_FILE, CHECKPOINT_FILE) else path)
        if folder.holds(CHECKPOINT_FILE):
            with contextlib.suppress(ValueError):  # the weights may outlive a damaged checkpoint
                checkpoint = Checkpoint.read(folder.path / CHECKPOINT_FILE)
                tensors = folder.read_weights(checkpoint) or checkpoint.trained_weights
                return cls(Weights(source, tensors, {}), checkpoint.notes)
        return cls(read_weights(source), {})

    def settings(self) -> dict[str, Any]:
        """A new run's defaults: the weights' model, and the split of the run that made them."""
        run = self.notes.get("run", {})
        model = run.get("model") or self.weights.config.get("architecture", "").removesuffix("_100")
        settings: dict[str, Any] = {"model": model} if model in BUILT_IN else {}
        if self.notes.get("held_out") == "validation":
            settings |= {name: run.get(name) for name in ("validation", "stratify")}
            settings["split_seed"] = run.get("split_seed", run["seed"])
        return settings

    def reading(self) -> dict[str, Any]:
        """How image files were prepared for these weights, as far as that is known."""
        if config := self.weights.config:
            resize = {"squash": "stretch", "border": "pad"}.get(config.get("crop_mode", ""), "crop")
            method = config.get("interpolation"), config.get("crop_pct")
            return dict(zip(FITTING, (config["input_size"], resize, *method), strict=True))
        reading = self.notes.get("reading", {}) | {"shape": self.notes.get("input_shape")}
        return {name: reading.get(name) for name in FITTING} if reading["shape"] else {}

    def statistics(self) -> dict[str, Any]:
        """The state of the Standardize that the weights expect, if they are for photographs."""
        run, config = self.notes.get("run", {}), self.weights.config
        if run.get("model") in LARGE_MODELS or run.get("adds_preprocessing"):
            return {name: self.weights.tensors[f"1.{name}"] for name in ("mean", "std")}
        return Standardize(3, config["mean"], config["std"]).state_dict() if config else {}

    def load_into(self, structure: Structure, classes: tuple[str, ...]) -> bool:
        """Put the weights into a model. Returns whether they have a last layer for `classes`."""
        layer, fresh = structure.last_layer, structure.last_layer.state_dict()
        has_last = self.weights.load_into(structure.model, layer)
        if has_last and tuple(self.notes.get("class_names", classes)) == classes:
            return True
        # Zeros give every class the same score, where random weights would have to be unlearnt.
        zeros = {key: x * 0 for key, x in fresh.items()}
        layer.load_state_dict(zeros if structure.feature_bytes else fresh)
        return False


class NeverWorse(EarlyStopping):
    """Early stopping in which the first weights are epoch 0, and no less accurate epoch is kept.

    `kind` is "" or "balanced_", with which the figures' names begin. Weights whose last layer is
    `untrained` set no standard. With `prefers_last`, it keeps the last epoch that meets the
    standard: a few validation images cannot tell good epochs apart, and the last is usually best.
    """

    def __init__(
        self, validation: Validation, patience: int, kind: str, untrained: bool, prefers_last: bool
    ) -> None:
        super().__init__(f"validation_{kind}loss", patience)
        self.validation, self.accuracy = validation, f"validation_{kind}accuracy"
        self.untrained, self.prefers_last = untrained, prefers_last
        self.start: dict[str, Any] = {}  # the entry of epoch 0

    def on_train_begin(self, trainer: Trainer) -> None:
        if not (trainer._is_restored(self) or self.untrained):
            self.start = {"epoch": 0}
            self.validation.on_epoch_end(trainer, self.start)
            self.on_epoch_end(trainer, self.start)

    def _improves(self, entry: Mapping[str, Any]) -> bool:
        now = entry.get(self.accuracy, 0), -entry.get(self.monitor, np.inf)
        first = self.start.get(self.accuracy, 0), -self.start.get(self.monitor, np.inf)
        return now >= first and (self.prefers_last or super()._improves(entry))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"start": self.start}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self.start = saved["start"]

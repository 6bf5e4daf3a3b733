"""A run: a model that `minidl train` left in a folder, from which it can be used again."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import nn
from minidl._support.files import printable
from minidl.core import Shape, rng
from minidl.data import Dataset
from minidl.data.image_sets import read_fitted
from minidl.data.layout import Options
from minidl.models.catalog import BUILT_IN, is_custom
from minidl.models.pretrained import MODEL_FILE
from minidl.nn import functional as F
from minidl.training.checkpoints import CHECKPOINT_FILE, Checkpoint, RunFolder, fingerprint
from minidl.training.recipe import Job, Settings, scores_in_blocks, stored_options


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
        """Whether training reached its last epoch, or stopped early."""
        return bool(self._notes["is_finished"])

    @property
    def held_out_name(self) -> str:
        """What the "validation" figures in `history` were measured on: "test" or "validation"."""
        return str(self._notes["held_out"])

    def probabilities(self, dataset: Dataset) -> NDArray[Any]:
        """Each image's probability of each class, `(N, classes)`."""
        return np.concatenate(list(self._probability_blocks(dataset)))

    def _probability_blocks(self, dataset: Dataset) -> Iterator[NDArray[Any]]:
        if dataset.input_shape != self.input_shape:
            raise ValueError(
                f"the model takes images of (channels, height, width) {self.input_shape}, "
                f"but the data has {dataset.input_shape}"
            )
        for scores in scores_in_blocks(self.model, dataset, len(self.class_names)):
            yield F.softmax(scores).numpy()

    def held_out(self) -> tuple[Dataset, str]:
        """The data behind the "validation" figures in `history`, and its name."""
        job = self._job()
        return job.held_out, job.held_out_name

    def _job(self) -> Job:
        job = self._settings.load_data(self._notes)
        if job.split_from and fingerprint(job.train) != self._notes["fingerprint"]:
            raise ValueError(f"{self.data} has changed, so its validation split is not the run's")
        return job

    def read_image(self, path: str | os.PathLike[str]) -> NDArray[Any]:
        """An image file as uint8 `(H, W)` or `(H, W, C)`, prepared as the run's own images were.

        For a run on MNIST-like digits, the digit is found and centred.
        """
        return read_fitted(Path(path), self._options(Options()))

    def _options(self, given: Options) -> Options:
        """How to read other data for this model."""
        options = stored_options(self._notes, given)
        options.channel_order = given.channel_order
        if self._notes["preprocessing"] == "digit":
            options.resize = "digit"
        return options


def load_run(
    folder: str | os.PathLike[str], model: str | Callable[..., nn.Module] | None = None
) -> Run:
    """The run that `minidl train` left in `folder`, with its model on the active device.

    A folder never makes minidl import code. So for a `model` of your own, pass its class or
    function again, or a name such as "nets.py:Net".
    """
    folder = Path(folder)
    checkpoint = read_checkpoint(folder)
    if not checkpoint.position.has_trained:
        raise ValueError(f"the run in {folder} has not trained yet. Continue it with --resume")
    settings = saved_settings(checkpoint)
    check_model_is_given(folder, settings, model)
    is_finished = checkpoint.position.is_finished(settings.epochs)
    notes: dict[str, Any] = checkpoint.notes | {"is_finished": is_finished}
    shape, names = tuple(notes["input_shape"]), tuple(map(printable, notes["class_names"]))

    random_state = rng.get_rng_state()  # drawing weights that we then replace should leave no trace
    try:
        built = settings.network(shape, len(names), model)
    finally:
        rng.set_rng_state(random_state)
    try:
        weights = RunFolder(folder).read_weights(checkpoint) or checkpoint.trained_weights
        built.load_state_dict(weights)
    except (KeyError, ValueError) as error:
        cause = error.args[0]
        raise ValueError(f"the weights in {folder} do not fit this model: {cause}") from None
    history = checkpoint.position.history
    return Run(built.eval(), settings.model, shape, names, settings.data, history, settings, notes)


def check_model_is_given(folder: Path, settings: Settings, model: object) -> None:
    """The name in a folder is only ever shown, since the folder may come from anyone."""
    if is_custom(settings.model) and (model is None or model in list(BUILT_IN)):
        raise ValueError(
            f"{folder} was trained with the model {settings.model!r}, and a run's folder never "
            "makes minidl import code. If you trust that code, name it again with --model"
        )
    if not is_custom(settings.model) and model not in (None, settings.model):
        raise ValueError(
            f"{folder} holds the built-in model {settings.model}, so leave out --model"
        )


def read_checkpoint(folder: Path) -> Checkpoint:
    """The checkpoint of a run that `minidl train` wrote."""
    if not (folder / CHECKPOINT_FILE).is_file():
        cause = f"it has no {CHECKPOINT_FILE}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a run of `minidl train`: {cause}")
    checkpoint = Checkpoint.read(folder / CHECKPOINT_FILE)
    if "run" not in checkpoint.notes:
        raise ValueError(
            f"{folder} is from minidl.fit, so the command does not know its data. "
            f"In Python: model.load_state_dict(minidl.load(folder / {MODEL_FILE!r}))"
        )
    return checkpoint


def saved_settings(checkpoint: Checkpoint) -> Settings:
    """The settings with which a run began."""
    saved = checkpoint.notes["run"].items()
    given: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in saved}
    return Settings(**given)

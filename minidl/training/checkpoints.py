"""Checkpoints: the file, the folder that keeps it beside the weights, and what a resume must match.

A checkpoint is one safetensors file with all that training needs in order to go on. Its tensors are
"model.KEY", "result.KEY", "optimizer.NUMBER.NAME" and "callbacks...". The rest is JSON in the
metadata. docs/training.md describes the format.
"""

import contextlib
import json
import os
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from minidl import optim
from minidl.core import Tensor
from minidl.data import Augment, DataLoader, Dataset
from minidl.data.dataset import LazyArray
from minidl.models.pretrained import MODEL_FILE
from minidl.nn.serialization import load_with_metadata, pack, save, unpack

FORMAT_VERSION = 2
METADATA_KEY, CHECKSUM_KEY = "minidl.checkpoint", "minidl.checksum"
CHECKPOINT_FILE, HISTORY_FILE, LOCK_FILE = "checkpoint.safetensors", "history.csv", ".lock"
EMPTY_BLOCK = bytes(4096)  # what a disk or a copy that has failed leaves in a file


@dataclass
class Position:
    """How far training has come."""

    history: list[dict[str, Any]] = field(default_factory=list)  # one entry per finished epoch
    batch: int = 0  # the batches of the next epoch that are done. The rest is about those
    order_seed: int | None = None
    totals: list[dict[str, Any]] = field(default_factory=list)  # each rank's Tally
    seconds: float = 0.0
    steps: int = 0  # of all epochs
    lr: float = 0.0  # of the last step
    is_stopped: bool = False  # by a callback
    owes_on_epoch: bool = False  # so that after a kill, what `on_epoch` changes is not lost

    def is_finished(self, epochs: int) -> bool:
        """Whether a run of so many `epochs` has reached its end, or was stopped."""
        return self.epoch >= epochs or self.is_stopped

    def start_next_epoch(self, entry: dict[str, Any]) -> None:
        """End this epoch with `entry`."""
        self.history.append(entry)
        self.batch, self.order_seed, self.totals, self.seconds = 0, None, [], 0.0

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history)

    @property
    def has_trained(self) -> bool:
        """Whether any step was taken."""
        return bool(self.history or self.batch)


@dataclass
class Checkpoint:
    """The state of a training run between two steps."""

    weights: dict[str, Tensor]
    result: dict[str, Tensor]  # the weights that training ended with, if they are not the last
    optimizer: dict[str, Any]
    callbacks: dict[str, Any]
    random_state: dict[str, Any]
    position: Position
    settings: dict[str, Any]  # what must be the same when training resumes
    environment: dict[str, Any]  # what must be the same for it to go on bit for bit
    notes: dict[str, Any]  # whatever else the caller wants to keep

    @property
    def trained_weights(self) -> dict[str, Tensor]:
        """The weights to use: the result, or else the last ones."""
        return self.result or self.weights

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Refuse to resume with `settings`, unless they are the run's."""
        if found := differences(self.settings, settings):
            raise ValueError(f"cannot resume with other settings: {found}")

    def write(self, path: str | os.PathLike[str]) -> None:
        """Replace the file at `path`, atomically."""
        tensors = {f"model.{key}": value for key, value in self.weights.items()}
        tensors |= {f"result.{key}": value for key, value in self.result.items()}
        arrays: dict[str, Any] = {}
        callbacks = pack(self.callbacks, "callbacks", arrays)
        tensors |= {key: Tensor.wrap(array) for key, array in arrays.items()}
        plain_state: dict[int, dict[str, Any]] = {}
        for number, state in self.optimizer["state"].items():
            plain_state[number] = {}
            for name, value in state.items():
                if isinstance(value, Tensor):
                    tensors[f"optimizer.{number}.{name}"] = value
                else:
                    plain_state[number][name] = value
        document = {name: x for name, x in vars(self).items() if name not in ("weights", "result")}
        document |= {"format_version": FORMAT_VERSION, "position": asdict(self.position)}
        document |= {"optimizer": {**self.optimizer, "state": plain_state}, "callbacks": callbacks}
        text = json.dumps(document, default=_as_number)
        save(tensors, path, {METADATA_KEY: text, CHECKSUM_KEY: checksum_of(text, tensors)})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """The checkpoint at `path`, with its tensors on the host."""
        tensors, metadata = load_with_metadata(path, "cpu")
        if METADATA_KEY not in metadata:
            raise ValueError(f"{path} holds tensors, but is not a checkpoint")
        text = metadata[METADATA_KEY]
        try:
            document = json.loads(text)
            version = document.pop("format_version")
            if version <= FORMAT_VERSION:
                if metadata.get(CHECKSUM_KEY) != checksum_of(text, tensors):
                    raise ValueError("its checksum does not match")
                return cls._from_parts(tensors, _upgraded(document) if version == 1 else document)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} is a damaged checkpoint: {error}") from error
        raise ValueError(
            f"{path} has checkpoint format {version}, but this minidl reads formats up to "
            f"{FORMAT_VERSION}. Use a newer minidl"
        )

    @classmethod
    def _from_parts(cls, tensors: dict[str, Tensor], document: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {"model": {}, "result": {}}
        for key, tensor in tensors.items():
            owner, _, name = key.partition(".")
            if owner in parts:
                parts[owner][name] = tensor
            elif owner == "optimizer":
                number, _, name = name.partition(".")
                document["optimizer"]["state"][number][name] = tensor
        document["position"] = Position(**document["position"])
        document["callbacks"] = unpack(document["callbacks"], tensors)
        return cls(parts["model"], parts["result"], **document)


def _upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one schedule in the place of the callbacks, and four fixed sums."""
    schedule, position = document.pop("schedule"), document["position"]
    callbacks = {} if schedule is None else {"Scheduling": {"schedules": [schedule]}}
    position["totals"] = [
        {"loss": [loss, samples], "accuracy": [correct, judged]}
        for loss, correct, judged, samples in position["totals"]
    ]
    return document | {"callbacks": pack(callbacks, "callbacks", {})}


def checksum_of(text: str, tensors: dict[str, Tensor]) -> str:
    """A CRC-32 of `text`, and then of the tensors' bytes in sorted key order."""
    checksum = zlib.crc32(text.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().tobytes(), checksum)
    return f"{checksum:08x}"


def _as_number(value: Any) -> Any:
    """JSON knows Python's numbers, but not NumPy's."""
    if not hasattr(value, "item"):
        raise TypeError(f"a checkpoint cannot hold {value!r}: use numbers, text, lists and dicts")
    return value.item()


@dataclass(frozen=True)
class RunFolder:
    """The `out` of `fit`, which holds a run's weights and its checkpoint.

    The command gives it `settings` of its own for a resume to match, and `notes` to keep.
    """

    path: Path
    settings: dict[str, Any] | None = None
    notes: dict[str, Any] = field(default_factory=dict)

    def holds(self, name: str) -> bool:
        """Whether it has a file of that name."""
        return (self.path / name).exists()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other runs out. A new run without weights leaves no trace."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, but a run needs a folder")
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with _locked(self.path):
                for name in (CHECKPOINT_FILE, MODEL_FILE, HISTORY_FILE):
                    for half_written in self.path.glob(f".{name}.*.tmp"):  # left by a kill
                        half_written.unlink()
                is_new = not self.holds(CHECKPOINT_FILE)
                try:
                    yield
                finally:
                    if is_new and not self.holds(MODEL_FILE):
                        (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
        finally:
            with contextlib.suppress(OSError):  # which it is as soon as a folder holds anything
                for path in made:
                    path.rmdir()

    def starting_point(self, resume: bool) -> Checkpoint | None:
        """The checkpoint to go on from, or None if a new run may begin here."""
        if not self.holds(CHECKPOINT_FILE):
            if self.holds(MODEL_FILE):
                raise FileExistsError(
                    f"{self.path} already holds {MODEL_FILE}, but no checkpoint to resume. "
                    "Choose another folder"
                )
            return None
        path = self.path / CHECKPOINT_FILE
        if resume:
            return Checkpoint.read(path)
        if self.holds(MODEL_FILE) or Checkpoint.read(path).position.has_trained:
            raise FileExistsError(
                f"{self.path} already holds a run. Go on with --resume (in Python, resume=True), "
                "or choose another folder"
            )
        return None  # that run never saved a step, so there is nothing to lose

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the weights and the checkpoint, each atomically."""
        try:
            # The weights go first, so that a finished checkpoint vouches for them.
            if checkpoint.position.has_trained:
                self._write_weights(checkpoint)
            checkpoint.write(self.path / CHECKPOINT_FILE)
        except OSError as error:
            message = f"{error.strerror or error}.{self.what_is_kept()}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from error

    def what_is_kept(self) -> str:
        """A sentence to add to an error, if there is work that the error has spared."""
        sentence = f" The last good checkpoint in {self.path} is whole."
        return sentence if self.holds(MODEL_FILE) else ""

    def mend_weights(self, checkpoint: Checkpoint) -> None:
        """Write the weights again if their file has gone or is damaged."""
        if checkpoint.position.has_trained and self.read_weights(checkpoint) is None:
            if self.holds(MODEL_FILE):  # kept, in case we have misjudged it
                (self.path / MODEL_FILE).replace(self.path / f"{MODEL_FILE}.damaged")
            self._write_weights(checkpoint)

    def read_weights(self, checkpoint: Checkpoint) -> dict[str, Tensor] | None:
        """Those in the weights' file, which its owner may have replaced, unless it is damaged."""
        path, expected = self.path / MODEL_FILE, checkpoint.trained_weights
        if not path.exists():
            return None
        with contextlib.suppress(ValueError):
            weights, metadata = load_with_metadata(path, "cpu")
            if checksum_of("", weights) == metadata.get(CHECKSUM_KEY, checksum_of("", expected)):
                return weights
            # Without a checksum, the file is from format 1 or from its owner's own `save`.
            if CHECKSUM_KEY not in metadata and not _has_hole(weights, expected):
                message = f"{path} differs from the checkpoint, and is used as it is"
                warnings.warn(message, stacklevel=2)
                return weights
        message = f"{path} is damaged, so the weights are restored from the checkpoint"
        warnings.warn(message, stacklevel=2)
        return None

    def _write_weights(self, checkpoint: Checkpoint) -> None:
        weights = checkpoint.trained_weights
        save(weights, self.path / MODEL_FILE, {CHECKSUM_KEY: checksum_of("", weights)})


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A lock that the system drops when the process ends, however it ends."""
    import filelock

    # A soft lock is a mere file, which would outlive a killed run.
    lock = filelock.FileLock(folder / LOCK_FILE, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"another run is training in {folder} right now. Stop it, or choose another folder"
        ) from None
    except (OSError, NotImplementedError):
        pass  # a finished run may be read-only, and some network file systems cannot lock
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / LOCK_FILE).unlink()
        lock.release()


def _has_hole(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Whether some tensors are as expected, while others have gained a long stretch of zeros."""
    if weights.keys() != expected.keys():
        return False
    contents = {key: x.numpy().tobytes() for key, x in weights.items()}
    changed = [x for key, x in contents.items() if x != expected[key].numpy().tobytes()]
    return len(changed) < len(weights) and EMPTY_BLOCK in b"".join(changed)


def settings_of(
    loader: DataLoader, optimizer: optim.Optimizer, schedules: list[optim.Schedule], interval: str
) -> dict[str, Any]:
    """The choices behind a call of `fit`, as far as they can be seen from outside."""
    settings = {
        "data": fingerprint(loader.dataset),
        "batch_size": loader.batch_size,
        "shuffle": loader.shuffle,
        "sampler": None if loader.sampler is None else type(loader.sampler).__name__,
        "drop_last": loader.drop_last,
        "augment": _augmentation(loader.transform),
        "optimizer": type(optimizer).__name__,
        **optimizer.defaults,
        "schedule": ", ".join(type(schedule).__name__ for schedule in schedules) or None,
        "schedule_interval": None if interval == "auto" else interval,
    }
    for number, schedule in enumerate(schedules, start=1):
        # In a user's own schedule, we cannot tell a setting from a value that changes as it runs.
        if type(schedule).__module__.startswith("minidl."):
            for name, value in schedule.state_dict().items():
                if name not in ("last_epoch", "class"):
                    settings[name if number == 1 else f"{name} of schedule {number}"] = value
    return settings


def _augmentation(transform: Any) -> dict[str, Any] | None:
    if not isinstance(transform, Augment):
        return None
    optional = "crop", "jitter", "mask_fill"  # which checkpoints of format 1 do not have
    return {name: x for name, x in vars(transform).items() if x or name not in optional}


def fingerprint(dataset: Any) -> str:
    """A short text that changes when the data does. Of a user's own class, it is only the size."""
    if type(dataset) is not Dataset:
        return f"{len(dataset)} samples"
    checksum = 0
    for array in (dataset.images, dataset.labels):
        if isinstance(array, LazyArray):
            checksum ^= array.checksum()
        elif array is not None:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{len(dataset)} images with checksum {checksum:08x}"


def differences(
    old: dict[str, Any], new: dict[str, Any], form: str = "was {}, and is now {}"
) -> str:
    """Each entry that differs, in words. The text is empty if none does."""
    old, new = json.loads(json.dumps([old, new], default=_as_number))
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} {form.format(old.get(name), new.get(name))}" for name in changed)

"""The checkpoint file: one safetensors file with all that training needs in order to go on.

Its tensors are "model.KEY", "result.KEY", "optimizer.NUMBER.NAME" and "callbacks...". The rest is
JSON in the metadata.
"""

from __future__ import annotations

import contextlib
import json
import os
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import nn, optim
from minidl.backend.cpu.threads import get_num_threads
from minidl.compiler.compiled import Compiled
from minidl.core import rng
from minidl.core.tensor import Tensor
from minidl.data import Augment, DataLoader, Dataset
from minidl.data.dataset import LazyArray
from minidl.nn.serialization import load_with_metadata, pack, save, unpack
from minidl.training.callbacks import Callback
from minidl.training.distributed import World, running_statistics
from minidl.training.interrupts import CleanStop, deferred_interrupt

if TYPE_CHECKING:
    from minidl.training.trainer import Trainer

FORMAT_VERSION = 2
_METADATA_KEY, CHECKSUM_KEY = "minidl.checkpoint", "minidl.checksum"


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
        document = {
            "format_version": FORMAT_VERSION,
            "optimizer": {**self.optimizer, "state": plain_state},
            "callbacks": callbacks,
            "random_state": self.random_state,
            "position": asdict(self.position),
            "settings": self.settings,
            "environment": self.environment,
            "notes": self.notes,
        }
        text = to_json(document)
        save(tensors, path, {_METADATA_KEY: text, CHECKSUM_KEY: checksum_of(text, tensors)})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """The checkpoint at `path`, with its tensors on the host."""
        tensors, metadata = load_with_metadata(path, "cpu")
        if _METADATA_KEY not in metadata:
            raise ValueError(f"{path} holds tensors, but is not a checkpoint")
        text = metadata[_METADATA_KEY]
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
    def _from_parts(cls, tensors: dict[str, Tensor], document: dict[str, Any]) -> Checkpoint:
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


def to_json(value: Any) -> str:
    """`value` as a checkpoint holds it."""
    return json.dumps(value, default=_as_number)


def _as_number(value: Any) -> Any:
    """JSON knows Python's numbers, but not NumPy's."""
    if not hasattr(value, "item"):
        raise TypeError(f"a checkpoint cannot hold {value!r}: use numbers, text, lists and dicts")
    return value.item()


CHECKPOINT_FILE, MODEL_FILE, LOCK_FILE = "checkpoint.safetensors", "model.safetensors", ".lock"
EMPTY_BLOCK = bytes(4096)  # what a disk or a copy that has failed leaves in a file


@dataclass(frozen=True)
class RunFolder:
    """The `out` of `fit`, with `settings` of its own for a resume to match, and `notes`."""

    path: Path
    settings: dict[str, Any] | None = None
    notes: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def claimed(folder: Path | None) -> Iterator[None]:
    """Make `folder` and keep other runs out. A new run that saves no weights leaves no trace."""
    if folder is None:
        yield
        return
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a run needs a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder):
            for name in (CHECKPOINT_FILE, MODEL_FILE):
                for half_written in folder.glob(f".{name}.*.tmp"):  # left by a killed process
                    half_written.unlink()
            is_new = not (folder / CHECKPOINT_FILE).exists()
            try:
                yield
            finally:
                if is_new and not (folder / MODEL_FILE).exists():
                    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    finally:
        with contextlib.suppress(OSError):  # which it is as soon as a folder holds anything
            for path in made:
                path.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A lock that the system drops when the process ends, however it ends."""
    import filelock

    lock = filelock.FileLock(folder / LOCK_FILE, timeout=0)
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


def starting_point(folder: Path, resume: bool) -> Checkpoint | None:
    """The checkpoint to go on from, or None if a new run may begin in `folder`."""
    has_weights = (folder / MODEL_FILE).exists()
    if not (folder / CHECKPOINT_FILE).exists():
        if has_weights:
            raise FileExistsError(
                f"{folder} already holds {MODEL_FILE}, but no checkpoint to resume. "
                "Choose another folder"
            )
        return None
    if resume:
        return Checkpoint.read(folder / CHECKPOINT_FILE)
    if has_weights or Checkpoint.read(folder / CHECKPOINT_FILE).position.has_trained:
        raise FileExistsError(
            f"{folder} already holds a run. Go on with --resume (in Python, resume=True), "
            "or choose another folder"
        )
    return None  # that run never saved a step, so there is nothing to lose


def store(folder: Path, checkpoint: Checkpoint) -> None:
    """Replace the weights and the checkpoint, each atomically."""
    try:
        # The weights go first, so that a finished checkpoint vouches for them.
        if checkpoint.position.has_trained:
            _save_weights(folder, checkpoint)
        checkpoint.write(folder / CHECKPOINT_FILE)
    except OSError as error:
        message = f"{error.strerror or error}.{what_is_kept(folder)}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def what_is_kept(folder: Path | None) -> str:
    """A sentence to add to an error, if there is work that the error has spared."""
    if folder is None or not (folder / MODEL_FILE).exists():
        return ""
    return f" The last good checkpoint in {folder} is whole."


def mend_weights(folder: Path, checkpoint: Checkpoint) -> None:
    """Write the weights again if their file has gone or is damaged."""
    if checkpoint.position.has_trained and _read_weights(folder, checkpoint) is None:
        if (folder / MODEL_FILE).exists():  # kept, in case we have misjudged it
            (folder / MODEL_FILE).replace(folder / f"{MODEL_FILE}.damaged")
        _save_weights(folder, checkpoint)


def trained_weights(folder: Path, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those in the weights' file, which its owner may have replaced, or else the checkpoint's."""
    return _read_weights(folder, checkpoint) or checkpoint.result or checkpoint.weights


def _save_weights(folder: Path, checkpoint: Checkpoint) -> None:
    weights = checkpoint.result or checkpoint.weights
    save(weights, folder / MODEL_FILE, {CHECKSUM_KEY: checksum_of("", weights)})


def _read_weights(folder: Path, checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    path, expected = folder / MODEL_FILE, checkpoint.result or checkpoint.weights
    if not path.exists():
        return None
    with contextlib.suppress(ValueError):
        weights, metadata = load_with_metadata(path, "cpu")
        found = checksum_of("", weights)
        if found == metadata.get(CHECKSUM_KEY, checksum_of("", expected)):
            return weights
        # Without a checksum, the file is from format 1 or from its owner's own `save`.
        if CHECKSUM_KEY not in metadata and not _has_hole(weights, expected):
            warnings.warn(f"{path} differs from the checkpoint, and is used as it is", stacklevel=2)
            return weights
    warnings.warn(
        f"{path} is damaged, so the weights are restored from the checkpoint", stacklevel=2
    )
    return None


def _has_hole(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Whether some tensors are as expected, while others have gained a long stretch of zeros."""
    if weights.keys() != expected.keys():
        return False
    changed = [
        k for k, x in weights.items() if x.numpy().tobytes() != expected[k].numpy().tobytes()
    ]
    content = b"".join(weights[key].numpy().tobytes() for key in changed)
    return len(changed) < len(weights) and EMPTY_BLOCK in content


def settings_of(
    loader: DataLoader, optimizer: optim.Optimizer, schedules: list[optim.Schedule], interval: str
) -> dict[str, Any]:
    """The choices behind a call of `fit`, as far as they can be seen from outside."""
    settings = {
        "data": fingerprint(loader.dataset),
        "batch_size": loader.batch_size,
        "shuffle": loader.shuffle,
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
            state, suffix = schedule.state_dict(), f" of schedule {number}" * (number > 1)
            settings |= {
                k + suffix: v for k, v in state.items() if k not in ("last_epoch", "class")
            }
    return settings


def _augmentation(transform: Any) -> dict[str, Any] | None:
    if not isinstance(transform, Augment):
        return None
    optional = "crop", "jitter", "mask_fill"  # which checkpoints of format 1 do not have
    return {name: x for name, x in vars(transform).items() if x or name not in optional}


def environment_of(model: nn.Module, world: World) -> dict[str, Any]:
    """What decides the order of sums, and so their rounding."""
    backend = model.parameters()[0].backend
    environment = {"backend": backend.name, "threads": get_num_threads(), "processes": world.size}
    return environment | {"compiled": isinstance(model, Compiled)}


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
    old, new = json.loads(to_json([old, new]))
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} {form.format(old.get(name), new.get(name))}" for name in changed)


@dataclass
class Saver:
    """Runs a Trainer with checkpoints, or without if there is no `folder`.

    Only the leader touches the folder, so the ranks need no shared file system.
    """

    trainer: Trainer
    folder: RunFolder | None
    settings: dict[str, Any]
    on_epoch: Callable[[dict[str, Any]], None] | None

    def train(self, resume: bool) -> None:
        """Train from the start or from the checkpoint, to the end."""
        trainer, world = self.trainer, self.trainer.world
        leader, *others = world.gather(self.settings)
        for other in others:
            if found := differences(leader, other, "is {} on rank 0, but {} on another"):
                raise ValueError(f"all ranks need the same data and settings: {found}")

        path = self.folder.path if self.folder else None
        with (
            claimed(path if world.rank == 0 else None),
            deferred_interrupt(path is not None) as interrupted,
        ):
            world.broadcast(trainer.model)
            self._begin(resume)
            try:
                trainer._run(self._save_and_report, interrupted)
            except CleanStop:
                raise CleanStop(f"Training can resume from {path}") from None
            except DivergedError as error:
                raise RuntimeError(
                    f"{error}.{what_is_kept(path)} Try a lower learning rate, "
                    "or find the op with minidl.detect_anomaly()"
                ) from None
            self._end()

    def _begin(self, resume: bool) -> None:
        trainer, checkpoint = self.trainer, None
        if self.folder is not None:
            checkpoint = trainer.world.on_leader(starting_point, self.folder.path, resume)
        elif resume:
            raise ValueError("fit: resume=True needs the folder to resume from, as out")
        if checkpoint is not None:
            self._restore(checkpoint)
        for callback in trainer.callbacks:
            callback.on_train_begin(trainer)
        if checkpoint is None:
            self._save()  # keeps the settings, and finds a full disk before any work
            return
        rng.set_rng_state(checkpoint.random_state)  # whatever the callbacks have drawn
        if trainer.position.owes_on_epoch:
            self._call_on_epoch()

    def _restore(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None
        trainer, position = self.trainer, checkpoint.position
        if found := differences(checkpoint.settings, self.settings):
            raise ValueError(f"cannot resume with other settings: {found}")
        trainer.model.load_state_dict(checkpoint.weights)
        callbacks = self._named_callbacks()
        for name, state in checkpoint.callbacks.items():
            if name in callbacks:
                callbacks[name].load_state_dict(state)
        trainer.optimizer.load_state_dict(checkpoint.optimizer)
        # Without the callback that stopped it, a run may go on.
        position.is_stopped &= checkpoint.callbacks.keys() - {"EpochLines"} <= callbacks.keys()
        position.steps = position.steps or position.epoch * len(trainer.loader) + position.batch
        trainer.position = position

        then = {"compiled": False} | checkpoint.environment  # the entry is optional
        found = differences(then, environment_of(trainer.model, trainer.world))
        goes_on = position.epoch < trainer.epochs and not position.is_stopped
        if found and goes_on and trainer.world.rank == 0:
            message = f"the result will not match an unbroken run bit for bit: {found}"
            warnings.warn(message, stacklevel=2)
        trainer.world.on_leader(mend_weights, self.folder.path, checkpoint)

    def _save_and_report(self, ends_epoch: bool) -> None:
        trainer = self.trainer
        learnt = [*trainer.model.parameters(), *running_statistics(trainer.model.modules())]
        if not all(np.isfinite(x.numpy()).all() for x in learnt):
            epoch = trainer.position.epoch + (not ends_epoch)
            raise DivergedError(f"a weight became NaN or infinite in epoch {epoch}")
        trainer.position.owes_on_epoch = ends_epoch and self.on_epoch is not None
        self._save()
        if ends_epoch:
            for callback in trainer.callbacks:
                callback.on_epoch_saved(trainer, trainer.history[-1])
        if trainer.position.owes_on_epoch:
            self._call_on_epoch()

    def _call_on_epoch(self) -> None:
        """It may read the checkpoint, and may change the rate. So it runs between two saves."""
        self.trainer.position.owes_on_epoch = False
        try:
            if self.on_epoch is not None:
                self.on_epoch(self.trainer.history[-1])
        except BaseException:
            if self.trainer.world.size == 1:  # other ranks would not join in
                self._save()
            raise
        self._save()

    def _end(self) -> None:
        """A callback may put other weights in the model. The checkpoint keeps the last ones too."""
        trainer = self.trainer
        last = trainer.model.state_dict()
        for callback in trainer.callbacks:
            callback.on_train_end(trainer)
        if any((x != last[key]).any() for key, x in trainer.model.state_dict().items()):
            self._save(last)

    def _save(self, last_weights: dict[str, Tensor] | None = None) -> None:
        if (folder := self.folder) is not None:
            self.trainer.world.on_leader(
                lambda: store(folder.path, self._snapshot(folder.notes, last_weights))
            )

    def _snapshot(
        self, notes: dict[str, Any], last_weights: dict[str, Tensor] | None
    ) -> Checkpoint:
        trainer, weights = self.trainer, self.trainer.model.state_dict()
        return Checkpoint(
            weights=last_weights or weights,
            result=weights if last_weights else {},
            optimizer=trainer.optimizer.state_dict(),
            callbacks={name: x.state_dict() for name, x in self._named_callbacks().items()},
            random_state=rng.get_rng_state(),
            position=trainer.position,
            settings=self.settings,
            environment=environment_of(trainer.model, trainer.world),
            notes=notes,
        )

    def _named_callbacks(self) -> dict[str, Callback]:
        """By their classes' names. A second of one class is "Name 2"."""
        named, counts = {}, Counter[str]()
        for callback in self.trainer.callbacks:
            counts[name := type(callback).__name__] += 1
            named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
        return named


class DivergedError(RuntimeError):
    """The loss or a weight is no longer finite."""

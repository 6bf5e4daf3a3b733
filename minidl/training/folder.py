"""The folder that training writes to. It has one writer at a time, and never loses a run."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minidl.serialization import load_with_metadata, save
from minidl.tensor import Tensor
from minidl.training.checkpoint import CHECKSUM_KEY, Checkpoint, checksum_of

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

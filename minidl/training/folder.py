"""The folder that training writes to. It has one writer at a time, and never loses a run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from minidl.serialization import save
from minidl.training.checkpoint import Checkpoint

CHECKPOINT_FILE, MODEL_FILE = "checkpoint.safetensors", "model.safetensors"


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
    with _locked(folder):
        for name in (CHECKPOINT_FILE, MODEL_FILE):
            for half_written in folder.glob(f".{name}.*.tmp"):  # left by a killed process
                half_written.unlink()
        is_new = not (folder / CHECKPOINT_FILE).exists()
        try:
            yield
        finally:
            if is_new and not (folder / MODEL_FILE).exists():
                with contextlib.suppress(OSError):
                    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
                    for path in made:
                        path.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A lock that the system drops when the process ends, however it ends."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"another run is training in {folder} right now. Stop it, or choose another folder"
            ) from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)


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
            save(checkpoint.weights, folder / MODEL_FILE)
        checkpoint.write(folder / CHECKPOINT_FILE)
    except OSError as error:
        message = f"{error.strerror or error}.{what_is_kept(folder)}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def what_is_kept(folder: Path | None) -> str:
    """A sentence to add to an error, if there is work that the error has spared."""
    if folder is None or not (folder / MODEL_FILE).exists():
        return ""
    return f" The last good checkpoint in {folder} is whole."


def restore_weights(folder: Path, checkpoint: Checkpoint) -> None:
    """Write the weights again if their file has gone."""
    if checkpoint.position.has_trained and not (folder / MODEL_FILE).exists():
        save(checkpoint.weights, folder / MODEL_FILE)

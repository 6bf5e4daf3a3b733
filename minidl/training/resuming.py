"""What must stay the same for a resumed run to end where an unbroken one does."""

import json
import zlib
from typing import Any

import numpy as np

from minidl import nn, optim
from minidl.backend import get_num_threads
from minidl.compiler.compiled import Compiled
from minidl.data import Augment, DataLoader, Dataset
from minidl.data.lazy import LazyArray
from minidl.training.checkpoint import to_json
from minidl.training.distributed import World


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

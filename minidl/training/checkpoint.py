"""The checkpoint file: one safetensors file with all that training needs in order to go on.

Its tensors are "model.KEY" and "optimizer.NUMBER.NAME". The rest is JSON in the metadata.
"""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from minidl import nn, optim, rng
from minidl.serialization import load_with_metadata, save
from minidl.tensor import Tensor

FORMAT_VERSION = 1
_METADATA_KEY, _CHECKSUM_KEY = "minidl.checkpoint", "minidl.checksum"


@dataclass
class Position:
    """How far training has come."""

    history: list[dict[str, Any]] = field(default_factory=list)  # one entry per finished epoch
    batch: int = 0  # the batches of the next epoch that are done. The rest is about those
    order_seed: int | None = None
    totals: list[list[Any]] = field(default_factory=list)  # each rank's Tally
    seconds: float = 0.0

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
    optimizer: dict[str, Any]
    schedule: dict[str, Any] | None
    random_state: dict[str, Any]
    position: Position
    settings: dict[str, Any]  # what must be the same when training resumes
    environment: dict[str, Any]  # what must be the same for it to go on bit for bit
    notes: dict[str, Any]  # whatever else the caller wants to keep

    def restore(
        self, model: nn.Module, optimizer: optim.Optimizer, schedule: optim.Schedule | None
    ) -> None:
        """Put the model, the optimiser, the schedule and the random state back."""
        model.load_state_dict(self.weights)
        if schedule is not None and self.schedule is not None:
            schedule.load_state_dict(self.schedule)
        optimizer.load_state_dict(self.optimizer)
        rng.set_rng_state(self.random_state)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Replace the file at `path`, atomically."""
        tensors = {f"model.{key}": value for key, value in self.weights.items()}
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
            "schedule": self.schedule,
            "random_state": self.random_state,
            "position": asdict(self.position),
            "settings": self.settings,
            "environment": self.environment,
            "notes": self.notes,
        }
        text = to_json(document)
        save(tensors, path, {_METADATA_KEY: text, _CHECKSUM_KEY: _checksum(text, tensors)})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """The checkpoint at `path`, with its tensors on the host."""
        tensors, metadata = load_with_metadata(path, "cpu")
        if _METADATA_KEY not in metadata:
            raise ValueError(f"{path} holds tensors, but is not a checkpoint")
        text = metadata[_METADATA_KEY]
        try:
            document = json.loads(text)
            version = document.pop("format_version")
            if version <= FORMAT_VERSION:
                if metadata.get(_CHECKSUM_KEY) != _checksum(text, tensors):
                    raise ValueError("its checksum does not match")
                return cls._from_parts(tensors, document)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} is a damaged checkpoint: {error}") from error
        raise ValueError(
            f"{path} has checkpoint format {version}, but this minidl reads formats up to "
            f"{FORMAT_VERSION}. Use a newer minidl"
        )

    @classmethod
    def _from_parts(cls, tensors: dict[str, Tensor], document: dict[str, Any]) -> "Checkpoint":
        weights = {}
        for key, tensor in tensors.items():
            owner, _, name = key.partition(".")
            if owner == "model":
                weights[name] = tensor
            else:
                number, _, name = name.partition(".")
                document["optimizer"]["state"][number][name] = tensor
        return cls(weights, **{**document, "position": Position(**document["position"])})


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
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

"""The checkpoint file: one safetensors file with all that training needs in order to go on.

Its tensors are "model.KEY", "result.KEY", "optimizer.NUMBER.NAME" and "callbacks...". The rest is
JSON in the metadata.
"""

import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from minidl.serialization import load_with_metadata, pack, save, unpack
from minidl.tensor import Tensor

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
    def _from_parts(cls, tensors: dict[str, Tensor], document: dict[str, Any]) -> "Checkpoint":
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

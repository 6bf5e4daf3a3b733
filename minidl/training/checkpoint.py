"""The checkpoint file: one safetensors file with all that training needs in order to go on.

Its tensors are "model.KEY" and "optimizer.NUMBER.NAME". The rest is JSON in the metadata.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from minidl import nn, optim, rng
from minidl.serialization import load_with_metadata, save
from minidl.tensor import Tensor

FORMAT_VERSION = 1
_METADATA_KEY = "minidl.checkpoint"


@dataclass
class Position:
    """How far training has come."""

    history: list[dict[str, Any]] = field(default_factory=list)  # one entry per finished epoch
    batch: int = 0  # the batches of the next epoch that are done, with their order and their sums
    order_seed: int | None = None
    totals: list[Any] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history)


@dataclass
class Checkpoint:
    """The state of a training run between two steps."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    schedule: dict[str, Any] | None
    random_state: dict[str, Any]
    position: Position
    settings: dict[str, Any]  # what must be the same when training resumes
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
            "notes": self.notes,
        }
        save(tensors, path, {_METADATA_KEY: json.dumps(document, default=_as_number)})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """The checkpoint at `path`, with its tensors on the host."""
        tensors, metadata = load_with_metadata(path, "cpu")
        if _METADATA_KEY not in metadata:
            raise ValueError(f"{path} holds tensors, but is not a checkpoint")
        try:
            document = json.loads(metadata[_METADATA_KEY])
            version = document.pop("format_version")
            if version <= FORMAT_VERSION:
                return cls._from_parts(tensors, document)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} is a damaged checkpoint: {error!r}") from error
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


def check_same_settings(saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse to resume with other settings, and name each difference."""
    wanted = json.loads(json.dumps(wanted, default=_as_number))
    differences = [
        f"{name} was {saved.get(name)}, and is now {wanted.get(name)}"
        for name in {**saved, **wanted}
        if saved.get(name) != wanted.get(name)
    ]
    if differences:
        raise ValueError(f"cannot resume with other settings: {'; '.join(differences)}")


def _as_number(value: Any) -> Any:
    """JSON knows Python's numbers, but not NumPy's."""
    if not hasattr(value, "item"):
        raise TypeError(f"a checkpoint cannot hold {value!r}: use numbers, text, lists and dicts")
    return value.item()

"""Saves the state of training to its folder, and brings it back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minidl import nn, optim, rng
from minidl.training import folder
from minidl.training.checkpoint import Checkpoint, Position
from minidl.training.distributed import World
from minidl.training.resuming import differences, environment_of


@dataclass
class Saver:
    """Only the leader touches `out`, so the ranks need no shared file system.

    With `out=None` nothing is saved. `settings` and `notes` go into each checkpoint.
    """

    model: nn.Module
    optimizer: optim.Optimizer
    schedule: optim.Schedule | None
    world: World
    settings: dict[str, Any]
    notes: dict[str, Any] = field(default_factory=dict)
    out: Path | None = None
    warn: Callable[[str], None] = warnings.warn

    def __post_init__(self) -> None:
        leader, *others = self.world.gather(self.settings)
        for other in others:
            if found := differences(leader, other, "is {} on rank 0, but {} on another"):
                raise ValueError(f"all ranks need the same data and settings: {found}")

    def start(self, resume: bool, epochs: int) -> Position:
        """Go back to the checkpoint in `out`, or write a first one there."""
        if self.out is None:
            if resume:
                raise ValueError("fit: resume=True needs the folder to resume from, as out")
            return Position()
        checkpoint = self.world.on_leader(folder.starting_point, self.out, resume)
        if checkpoint is None:
            self.save(Position())  # keeps the settings, and finds a full disk before any work
            return Position()

        if found := differences(checkpoint.settings, self.settings):
            raise ValueError(f"cannot resume with other settings: {found}")
        checkpoint.restore(self.model, self.optimizer, self.schedule)
        then = {"compiled": False} | checkpoint.environment  # the entry is optional
        found = differences(then, environment_of(self.model, self.world))
        if found and checkpoint.position.epoch < epochs and self.world.rank == 0:
            self.warn(f"the result will not match an unbroken run bit for bit: {found}")
        self.world.on_leader(folder.restore_weights, self.out, checkpoint)
        return checkpoint.position

    def save(self, position: Position) -> None:
        """Write the present state, which is that at `position`."""
        if (out := self.out) is not None:
            self.world.on_leader(lambda: folder.store(out, self._snapshot(position)))

    def _snapshot(self, position: Position) -> Checkpoint:
        return Checkpoint(
            self.model.state_dict(),
            self.optimizer.state_dict(),
            None if self.schedule is None else self.schedule.state_dict(),
            rng.get_rng_state(),
            position,
            self.settings,
            environment_of(self.model, self.world),
            self.notes,
        )

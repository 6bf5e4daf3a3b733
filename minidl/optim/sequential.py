"""Several schedules, one after the other."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minidl.optim.optimizer import Group, Optimizer
from minidl.optim.plateau import ReduceLROnPlateau
from minidl.optim.schedule import Schedule
from minidl.optim.schedules import checked_steps


class SequentialLR(Schedule):
    """Runs the `schedulers` in turn, such as a warm-up and then a decay.

    At each of the `milestones` the next one starts, from the optimiser's first rate.
    """

    _unsaved = "optimizer", "schedulers"

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[Schedule], milestones: Iterable[int]
    ) -> None:
        self.schedulers = list(schedulers)
        self.milestones = steps = checked_steps("SequentialLR", milestones, minimum=0)
        for part in self.schedulers:
            if not isinstance(part, Schedule) or part.optimizer is not optimizer:
                raise ValueError("SequentialLR: all schedulers must be schedules of its optimiser")
            if isinstance(part, ReduceLROnPlateau):
                raise ValueError("SequentialLR: it has no metric to give to a ReduceLROnPlateau")
        if len(steps) != len(schedulers) - 1 or any(a >= b for a, b in itertools.pairwise(steps)):
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedulers need {len(schedulers) - 1} rising "
                f"milestones, got {steps}"
            )
        super().__init__(optimizer)
        self._restart()  # each part has already set its own first rate

    def _current(self) -> Schedule:
        return self.schedulers[bisect.bisect_right(self.milestones, self.last_epoch)]

    def _restart(self) -> None:
        self.last_epoch = 0
        self._current()._restart()

    def update(self, group: Group, index: int) -> None:
        """The parts set the rates."""

    def step(self) -> None:
        super().step()
        if self.last_epoch in self.milestones:
            self._current()._restart()
        else:
            self._current().step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedulers": [x.state_dict() for x in self.schedulers]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if len(saved.get("schedulers", ())) != len(self.schedulers):
            raise ValueError("SequentialLR: the state is of another kind of schedule")
        for part, state in zip(self.schedulers, saved["schedulers"], strict=True):
            part.load_state_dict(state)
        super().load_state_dict(saved)
        current = self._current()  # whose momentum must stand, whatever a later part has set
        current.load_state_dict(current.state_dict())

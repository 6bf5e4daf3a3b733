"""What all learning-rate schedules share: their position, and their state."""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from minidl.optim.optimizer import Group, Optimizer
from minidl.shapes import is_integer


class Schedule:
    """Changes each group's learning rate from step to step. A subclass defines `update`.

    `last_epoch` is the number of steps taken, under PyTorch's name for it. `base_lrs` holds the
    rates from before the first schedule was attached.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("optimizer",)  # attributes that are no part of the state

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an optimiser, got {optimizer!r}")
        self.optimizer = optimizer
        self.last_epoch = 0
        self._apply()

    def update(self, group: Group, index: int) -> None:
        """Set the `index`th group's settings for step `self.last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def step(self) -> None:
        """Move on by one step."""
        self.last_epoch += 1
        self._apply()

    def _restart(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        self.last_epoch = 0
        self._apply()

    def _apply(self) -> None:
        groups = self.optimizer.param_groups
        for group in groups:
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs = [float(group["initial_lr"]) for group in groups]
        for index, group in enumerate(groups):
            self.update(group, index)

    def get_last_lr(self) -> list[float]:
        """Each group's current learning rate."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the settings, the position and the current rates, which JSON can hold."""
        own = {name: value for name, value in vars(self).items() if name not in self._unsaved}
        # With text in it, `minidl.save` does not make tensors of the numbers.
        return {"class": type(self).__name__, **copy.deepcopy(own), "lrs": self.get_last_lr()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`, and set the optimiser's rates to match."""
        name, groups = type(self).__name__, self.optimizer.param_groups
        if saved.keys() - {"class"} != self.state_dict().keys() - {"class"}:
            raise ValueError(f"{name}: the state is of another kind of schedule")
        if len(saved["lrs"]) != len(groups):
            raise ValueError(
                f"{name}: the state is of {len(saved['lrs'])} groups, not {len(groups)}"
            )
        not_own = "class", *self._unsaved
        own = {name: copy.deepcopy(x) for name, x in saved.items() if name not in not_own}
        rates = own.pop("lrs")
        vars(self).update(own)
        for group, base_lr in zip(groups, self.base_lrs, strict=False):
            group["initial_lr"] = base_lr
        self._apply()  # for what else a schedule sets, such as the momentum
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _count(self, name: str, value: Any) -> int:
        if not is_integer(value) or value < 1:
            raise ValueError(f"{type(self).__name__}: {name} must be 1 or more, got {value!r}")
        return int(value)

    def _factor(self, name: str, value: float) -> float:
        if not 0 <= value < math.inf:
            kind = type(self).__name__
            raise ValueError(f"{kind}: {name} must be a number of 0 or more, got {value}")
        return float(value)

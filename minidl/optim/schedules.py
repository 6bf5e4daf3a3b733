"""Learning-rate schedules. Call `schedule.step()` after the optimiser's step, or after an epoch.

StepLR and CosineAnnealingLR scale the rate that they find, so they combine with each other and
with changes made by hand. OneCycleLR overwrites it.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minidl.optim.optimizer import Group, Optimizer
from minidl.shapes import is_integer


class Schedule:
    """Changes each group's learning rate from step to step. A subclass defines `update`.

    `last_epoch` is the number of steps taken, under PyTorch's name for it. `base_lrs` holds the
    rates from before the first schedule was attached.
    """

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
        own = {name: value for name, value in vars(self).items() if name != "optimizer"}
        return copy.deepcopy(own) | {"lrs": self.get_last_lr()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`, and set the optimiser's rates to match."""
        name, groups = type(self).__name__, self.optimizer.param_groups
        if saved.keys() != self.state_dict().keys():
            raise ValueError(f"{name}: the state is of another kind of schedule")
        if len(saved["lrs"]) != len(groups):
            raise ValueError(
                f"{name}: the state is of {len(saved['lrs'])} groups, not {len(groups)}"
            )
        own = copy.deepcopy(dict(saved))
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


class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        if not 0 <= gamma < math.inf:
            raise ValueError(f"StepLR: gamma must be a number of 0 or more, got {gamma}")
        self.step_size, self.gamma = self._count("step_size", step_size), float(gamma)
        super().__init__(optimizer)

    def update(self, group: Group, index: int) -> None:
        if self.last_epoch and self.last_epoch % self.step_size == 0:
            group["lr"] *= self.gamma


class CosineAnnealingLR(Schedule):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_max` steps.

        lr = eta_min + (base_lr - eta_min) * (1 + cos(pi * step / T_max)) / 2

    Loshchilov and Hutter (2017), "SGDR: stochastic gradient descent with warm restarts".
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = self._count("T_max", T_max), float(eta_min)
        super().__init__(optimizer)

    def update(self, group: Group, index: int) -> None:
        if self.last_epoch == 0:
            return
        before = 1 - _cosine((self.last_epoch - 1) / self.T_max)  # the wave's height, from 1 to 0
        now = 1 - _cosine(self.last_epoch / self.T_max)
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # no ratio climbs out of zero
            group["lr"] += (self.base_lrs[index] - self.eta_min) * now
        else:
            group["lr"] = _between(self.eta_min, group["lr"], now / before)


class OneCycleLR(Schedule):
    """Lifts the rate to `max_lr` over the first `pct_start` of the steps, then lets it die away.

    The momentum (Adam's first beta) moves the opposite way. Give `total_steps`, or `epochs` and
    `steps_per_epoch`, and step it after every batch.

    The rate starts at `max_lr / div_factor` and ends `final_div_factor` times lower still, along
    "cos" or "linear" curves, the `anneal_strategy`. With `cycle_momentum`, the momentum runs from
    `max_momentum` to `base_momentum` and back. Smith and Topin (2019), "Super-convergence".
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        groups = len(optimizer.param_groups)
        rates = max_lr if isinstance(max_lr, Iterable) else [max_lr] * groups
        self.max_lrs = [float(rate) for rate in rates]
        if len(self.max_lrs) != groups or not all(0 <= lr < math.inf for lr in self.max_lrs):
            raise ValueError(f"OneCycleLR: max_lr must be a rate or {groups} rates, got {max_lr}")
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR: give total_steps, or epochs and steps_per_epoch")
            total_steps = self._count("epochs", epochs) * steps_per_epoch
        if not 0 <= pct_start <= 1:
            raise ValueError(f"OneCycleLR: pct_start must lie between 0 and 1, got {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"OneCycleLR: anneal_strategy is cos or linear, not {anneal_strategy}")
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError("OneCycleLR: this optimiser has no momentum. Use cycle_momentum=False")
        if not (div_factor > 0 and final_div_factor > 0):
            raise ValueError("OneCycleLR: div_factor and final_div_factor must be above zero")
        self.total_steps = self._count("total_steps", total_steps)
        self.pct_start, self.anneal_strategy = pct_start, anneal_strategy
        self.momenta = [max_momentum, base_momentum] if cycle_momentum else None
        self.div_factor, self.final_div_factor = div_factor, final_div_factor
        for group, rate in zip(optimizer.param_groups, self.max_lrs, strict=True):
            group["initial_lr"] = rate / div_factor
        super().__init__(optimizer)

    def step(self) -> None:
        if self.last_epoch >= self.total_steps:
            raise ValueError(f"OneCycleLR: stepped more than its {self.total_steps} total_steps")
        super().step()

    def update(self, group: Group, index: int) -> None:
        if index >= len(self.max_lrs):  # a group that was added later has no peak to aim for
            return
        peak_step, last_step = self.pct_start * self.total_steps - 1, self.total_steps - 1
        low_lr = self.max_lrs[index] / self.div_factor
        if self.last_epoch <= peak_step:
            height = self.last_epoch / peak_step if peak_step else 1.0
        else:
            height = (last_step - self.last_epoch) / ((last_step - peak_step) or 1)
            low_lr /= self.final_div_factor
        height = _cosine(height) if self.anneal_strategy == "cos" else height
        group["lr"] = _between(low_lr, self.max_lrs[index], height)
        if self.momenta is not None:
            momentum = _between(self.momenta[0], self.momenta[1], height)
            if "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            else:
                group["momentum"] = momentum


def _cosine(progress: float) -> float:
    """Goes from 0 to 1 as `progress` does, but slowly at both ends."""
    return (1 - math.cos(math.pi * progress)) / 2


def _between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress

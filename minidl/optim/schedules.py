"""Learning-rate schedules. Call `schedule.step()` after the optimiser's step, or after an epoch.

Most scale the rate that they find, so they combine with each other and with changes made by hand.
LambdaLR and OneCycleLR overwrite it.
"""

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, SupportsFloat

from minidl.core import checked_count, is_integer
from minidl.optim.optimizer import Group, Optimizer


class Schedule:
    """Changes each group's learning rate from step to step. A subclass defines `update`.

    `last_epoch` is the number of steps taken, under PyTorch's name for it. `base_lrs` holds the
    rates from before the first schedule was attached.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("optimizer",)  # attributes that are no part of the state

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = self._checked(optimizer)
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
        if (count := len(saved["lrs"])) != len(groups):
            raise ValueError(f"{name}: the state is of {count} groups, not {len(groups)}")
        not_own = "class", *self._unsaved
        own = {name: copy.deepcopy(x) for name, x in saved.items() if name not in not_own}
        rates = own.pop("lrs")
        vars(self).update(own)
        for group, base_lr in zip(groups, self.base_lrs, strict=False):
            group["initial_lr"] = base_lr
        self._apply()  # for what else a schedule sets, such as the momentum
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _checked(self, optimizer: object) -> Optimizer:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an optimiser, got {optimizer!r}")
        return optimizer

    def _count(self, name: str, value: Any) -> int:
        if not is_integer(value) or value < 1:
            raise ValueError(f"{type(self).__name__}: {name} must be 1 or more, got {value!r}")
        return int(value)

    def _factor(self, name: str, value: float) -> float:
        if not 0 <= value < math.inf:
            kind = type(self).__name__
            raise ValueError(f"{kind}: {name} must be a number of 0 or more, got {value}")
        return float(value)


class LambdaLR(Schedule):
    """Sets the rate to its first value times `lr_lambda(step)`. Each group may have its own."""

    _unsaved = "optimizer", "lr_lambdas"

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        groups = len(self._checked(optimizer).param_groups)
        functions = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        if len(functions) != groups or not all(map(callable, functions)):
            raise ValueError(
                f"LambdaLR: lr_lambda is a function or {groups} of them, got {lr_lambda!r}"
            )
        self.lr_lambdas = functions
        super().__init__(optimizer)

    def update(self, group: Group, index: int) -> None:
        if index < len(self.lr_lambdas):  # a group that was added later has no function
            factor = self.lr_lambdas[index](self.last_epoch)
            group["lr"] = self.base_lrs[index] * self._factor("lr_lambda's result", factor)


class LinearLR(Schedule):
    """Scales the rate by a factor: from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR: start_factor must lie in (0, 1] and end_factor in [0, 1], "
                f"got {start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor = float(start_factor), float(end_factor)
        self.total_iters = self._count("total_iters", total_iters)
        super().__init__(optimizer)

    def update(self, group: Group, index: int) -> None:
        if self.last_epoch <= self.total_iters:
            before = self._factor_at(self.last_epoch - 1) if self.last_epoch else 1
            group["lr"] *= self._factor_at(self.last_epoch) / before

    def _factor_at(self, step: int) -> float:
        return _between(self.start_factor, self.end_factor, step / self.total_iters)


class ExponentialLR(Schedule):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = self._factor("gamma", gamma)
        super().__init__(optimizer)

    def update(self, group: Group, index: int) -> None:
        if self.last_epoch:
            group["lr"] *= self.gamma


class MultiStepLR(Schedule):
    """Multiplies the rate by `gamma` at each step that is among the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones = _checked_steps("MultiStepLR", milestones)
        self.gamma = self._factor("gamma", gamma)
        super().__init__(optimizer)

    def update(self, group: Group, index: int) -> None:
        group["lr"] *= self.gamma ** self.milestones.count(self.last_epoch)


class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size = self._count("step_size", step_size)
        self.gamma = self._factor("gamma", gamma)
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
        groups = len(self._checked(optimizer).param_groups)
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


def _checked_steps(op: str, milestones: Iterable[int]) -> list[int]:
    """`milestones` as a list of integers."""
    if not isinstance(milestones, Iterable):
        raise TypeError(f"{op}: milestones is a list of steps, got {milestones!r}")
    return [checked_count(op, "milestones", step) for step in milestones]


def _cosine(progress: float) -> float:
    """Goes from 0 to 1 as `progress` does, but slowly at both ends."""
    return (1 - math.cos(math.pi * progress)) / 2


def _between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` after more than `patience` steps without a better metric.

    Call `step(metric)` after each epoch. With `mode="min"` lower is better, and with "max" higher.
    A gain counts from `threshold` on, which `threshold_mode` makes "rel" or "abs". After a cut it
    waits for `cooldown` steps. The rate stays above `min_lr`, one rate or one for each group, and a
    cut of less than `eps` is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        op, groups = "ReduceLROnPlateau", len(optimizer.param_groups)
        if mode not in ("min", "max"):
            raise ValueError(f'{op}: mode must be "min" or "max", got {mode!r}')
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f'{op}: threshold_mode must be "rel" or "abs", got {threshold_mode!r}')
        if not 0 <= factor < 1:
            raise ValueError(f"{op}: factor must lie in [0, 1), got {factor}")
        floors = min_lr if isinstance(min_lr, Sequence) else [min_lr] * groups
        if len(floors) != groups:
            raise ValueError(f"{op}: min_lr must be a rate or {groups} rates, got {min_lr}")
        self.min_lrs = [self._factor("min_lr", floor) for floor in floors]
        self.mode, self.factor, self.threshold_mode = mode, float(factor), threshold_mode
        self.threshold, self.eps = self._factor("threshold", threshold), self._factor("eps", eps)
        self.patience = checked_count(op, "patience", patience)
        self.cooldown = checked_count(op, "cooldown", cooldown)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    def update(self, group: Group, index: int) -> None:
        """Only a metric changes the rates."""

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Take this epoch's metric, a number or a Tensor with one element."""
        super().step()
        if self._is_better(float(metrics)):
            self.best, self.num_bad_epochs = float(metrics), 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for index, group in enumerate(self.optimizer.param_groups):
                floor = self.min_lrs[min(index, len(self.min_lrs) - 1)]  # a group may be new
                lower = max(group["lr"] * self.factor, floor)
                if group["lr"] - lower > self.eps:
                    group["lr"] = lower

    def _is_better(self, metric: float) -> bool:
        step = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + step) if self.threshold_mode == "rel" else self.best + step
        return metric > bar if self.mode == "max" else metric < bar


class SequentialLR(Schedule):
    """Runs the `schedulers` in turn, such as a warm-up and then a decay.

    At each of the `milestones` the next one starts, from the optimiser's first rate.
    """

    _unsaved = "optimizer", "schedulers"

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[Schedule], milestones: Iterable[int]
    ) -> None:
        self.schedulers = list(schedulers)
        self.milestones = steps = _checked_steps("SequentialLR", milestones)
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

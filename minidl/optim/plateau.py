"""The schedule that watches a metric."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from minidl.optim.optimizer import Group, Optimizer
from minidl.optim.schedule import Schedule
from minidl.shapes import checked_count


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

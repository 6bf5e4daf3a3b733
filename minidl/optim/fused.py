"""Hands SGD's and Adam's updates to a backend that runs them as one kernel. Only speed differs."""

import math
from collections import defaultdict
from typing import Any

from minidl.backend import Array, Backend
from minidl.optim.optimizer import Group, Optimizer, gradient_of, with_weight_decay
from minidl.tensor import Tensor


def sgd(self: Any, params: list[Tensor], group: Group) -> None:
    """SGD's update of all `params`, through `Backend.sgd_step`."""
    lr, momentum = float(group["lr"]), float(group["momentum"])
    if not momentum or group["nesterov"] or not _may_fuse(self, params, "sgd_step"):
        Optimizer._update_all(self, params, group)
        return
    states: dict[float, list[list[Array]]] = defaultdict(list)
    for param in params:
        dampening = group["dampening"] if "momentum_buffer" in self.state[param] else 0
        grad = with_weight_decay(gradient_of(param), param, group)
        states[dampening].append([param._data, grad, self.buffer(param, "momentum_buffer")])
    for dampening, arrays in states.items():
        params[0].backend.optimizer_steps("sgd_step", arrays, lr, momentum, 1.0 - float(dampening))


def adam(self: Any, params: list[Tensor], group: Group) -> None:
    """Adam's update of all `params`, through `Backend.adam_step`."""
    if not _may_fuse(self, params, "adam_step"):
        Optimizer._update_all(self, params, group)
        return
    states: dict[int, list[list[Array]]] = defaultdict(list)
    for param in params:
        grad = gradient_of(param)
        grad = grad if self._decay_is_decoupled else with_weight_decay(grad, param, group)
        moments = self.buffer(param, "exp_avg"), self.buffer(param, "exp_avg_sq")
        states[self.state[param]["step"]].append([param._data, grad, *moments])
    lr, betas = float(group["lr"]), tuple(map(float, group["betas"]))
    decay = 1 - lr * float(group["weight_decay"]) if self._decay_is_decoupled else 1.0
    for t, arrays in states.items():
        mean_bias, root_bias = 1 - betas[0] ** t, math.sqrt(1 - betas[1] ** t)
        step_size, eps = lr * root_bias / mean_bias, float(group["eps"]) * root_bias
        params[0].backend.optimizer_steps("adam_step", arrays, betas, step_size, eps, decay)


def _may_fuse(optimizer: Optimizer, params: list[Tensor], kernel: str) -> bool:
    """Whether the update is still our own, and the parameters' one backend has its own `kernel`."""
    if len({type(param._data) for param in params}) != 1:
        return False
    is_ours = optimizer.update.__module__.startswith(__package__)
    kind = type(params[0].backend)
    kernels = kernel, "optimizer_steps"
    return is_ours and any(getattr(kind, name) is not getattr(Backend, name) for name in kernels)

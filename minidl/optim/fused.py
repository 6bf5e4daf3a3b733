"""Hands SGD's and Adam's updates to a backend that runs each as one kernel. Only speed differs."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from minidl.backend import Array, Backend
from minidl.optim.optimizer import Group, with_weight_decay
from minidl.tensor import Tensor

Update: TypeAlias = Callable[[Any, Tensor, Array, Group], None]


def or_fused(kernel: str, fused: Callable[..., None]) -> Callable[[Update], Update]:
    """Run `fused` in place of the decorated update, where the backend has its own `kernel`."""

    def decorate(plain: Update) -> Update:
        @functools.wraps(plain)
        def update(self: Any, param: Tensor, grad: Array, group: Group) -> None:
            step = getattr(param.backend, kernel)
            if getattr(step, "__func__", None) is getattr(Backend, kernel):
                plain(self, param, grad, group)
            else:
                fused(self, param, grad, group, step)

        return update

    return decorate


def sgd(optimizer: Any, param: Tensor, grad: Array, group: Group, kernel: Any) -> None:
    """SGD's update, through `Backend.sgd_step`."""
    grad = with_weight_decay(grad, param, group)
    lr, momentum = float(group["lr"]), float(group["momentum"])
    if not momentum or group["nesterov"]:
        param.data[...] -= lr * grad
    if momentum:
        dampening = group["dampening"] if "momentum_buffer" in optimizer.state[param] else 0
        # Nesterov's step is the gradient, taken above, plus the velocity one step ahead.
        lr = lr * momentum if group["nesterov"] else lr
        velocity = optimizer.buffer(param, "momentum_buffer")
        kernel(param.data, grad, velocity, lr, momentum, 1.0 - float(dampening))


def adam(optimizer: Any, param: Tensor, grad: Array, group: Group, kernel: Any) -> None:
    """Adam's update, through `Backend.adam_step`."""
    lr, betas, decay = float(group["lr"]), tuple(map(float, group["betas"])), 1.0
    if optimizer._decay_is_decoupled:
        decay -= lr * float(group["weight_decay"])
    else:
        grad = with_weight_decay(grad, param, group)
    t = optimizer.state[param]["step"]
    mean_bias, root_bias = 1 - betas[0] ** t, math.sqrt(1 - betas[1] ** t)
    step_size, eps = lr * root_bias / mean_bias, float(group["eps"]) * root_bias
    moments = optimizer.buffer(param, "exp_avg"), optimizer.buffer(param, "exp_avg_sq")
    kernel(param.data, grad, moments, betas, step_size, eps, decay)

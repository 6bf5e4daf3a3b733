"""The update rules. SGD's and Adam's arithmetic is in `backend/base.py`, where it can be fused."""

import math

from minidl.backend import Array
from minidl.optim.optimizer import Group, Optimizer, Params
from minidl.tensor import Tensor


def _with_decay(grad: Array, param: Tensor, group: Group) -> Array:
    """The gradient after adding `weight_decay / 2 * param**2` to the loss."""
    return grad + float(group["weight_decay"]) * param.data if group["weight_decay"] else grad


class SGD(Optimizer):
    """Gradient descent. With `momentum`, it moves along a decaying sum of past gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def check(self, group: Group) -> None:
        super().check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum above zero, and no dampening")

    def update(self, param: Tensor, grad: Array, group: Group) -> None:
        grad = _with_decay(grad, param, group)
        lr, momentum = float(group["lr"]), float(group["momentum"])
        if not momentum or group["nesterov"]:
            param.data[...] -= lr * grad
        if momentum:
            is_first = "momentum_buffer" not in self.state[param]
            share = 1.0 if is_first else 1.0 - group["dampening"]
            # Nesterov's step is the gradient, taken above, plus the velocity one step ahead.
            lr = lr * momentum if group["nesterov"] else lr
            velocity = self.buffer(param, "momentum_buffer")
            param.backend.sgd_step(param.data, grad, velocity, lr, momentum, share)


class Adam(Optimizer):
    """Moves each element by its gradient's running mean over the root of its running square."""

    _decay_is_decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def update(self, param: Tensor, grad: Array, group: Group) -> None:
        lr, betas, shrink = float(group["lr"]), tuple(map(float, group["betas"])), 1.0
        if self._decay_is_decoupled:
            shrink -= lr * float(group["weight_decay"])
        else:
            grad = _with_decay(grad, param, group)
        # Both running means start at zero, and so are too small by a factor of 1 - beta**step.
        step = self.state[param]["step"]
        mean_bias, root_bias = 1 - betas[0] ** step, math.sqrt(1 - betas[1] ** step)
        step_size, eps = lr * root_bias / mean_bias, float(group["eps"]) * root_bias
        moments = self.buffer(param, "exp_avg"), self.buffer(param, "exp_avg_sq")
        param.backend.adam_step(param.data, grad, moments, betas, step_size, eps, shrink)


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, not through the gradient."""

    _decay_is_decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


class RMSprop(Optimizer):
    """Divides the gradient by the root of its running square, or with `centered` its variance."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def update(self, param: Tensor, grad: Array, group: Group) -> None:
        grad = _with_decay(grad, param, group)
        square = self.buffer(param, "square_avg")
        square += (1 - group["alpha"]) * (grad * grad - square)
        if group["centered"]:
            mean = self.buffer(param, "grad_avg")
            mean += (1 - group["alpha"]) * (grad - mean)
            square = square - mean * mean
        direction = grad / (square**0.5 + group["eps"])
        if group["momentum"]:
            velocity = self.buffer(param, "momentum_buffer")
            velocity[...] = direction = group["momentum"] * velocity + direction
        param.data[...] -= group["lr"] * direction


class Adadelta(Optimizer):
    """Scales the gradient by the ratio of recent steps' size to recent gradients' size."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def update(self, param: Tensor, grad: Array, group: Group) -> None:
        grad, share, eps = _with_decay(grad, param, group), 1 - group["rho"], group["eps"]
        grad_square, step_square = self.buffer(param, "square_avg"), self.buffer(param, "acc_delta")
        grad_square += share * (grad * grad - grad_square)
        direction = grad * ((step_square + eps) / (grad_square + eps)) ** 0.5
        step_square += share * (direction * direction - step_square)
        param.data[...] -= group["lr"] * direction

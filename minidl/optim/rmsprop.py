"""RMSprop and Adadelta, which divide each step by the gradient's recent size."""

from minidl.core import Array, Tensor
from minidl.optim.optimizer import Group, Optimizer, Params, with_weight_decay


class RMSprop(Optimizer):
    """Tieleman and Hinton (2012), lecture 6.5 of "Neural networks for machine learning".

        g = grad + weight_decay * param
        v = alpha * v + (1 - alpha) * g**2
        param -= lr * g / (sqrt(v) + eps)

    `centered` subtracts the squared running mean of g from v, as in Graves (2013). With `momentum`,
    the step is a decaying sum of those directions.
    """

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
        grad = with_weight_decay(grad, param, group)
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
    """Zeiler (2012), "Adadelta: an adaptive learning rate method". `rho` is the decay rate.

    g = grad + weight_decay * param
    v = rho * v + (1 - rho) * g**2
    d = g * sqrt((u + eps) / (v + eps))
    u = rho * u + (1 - rho) * d**2
    param -= lr * d
    """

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
        grad, rho, eps = with_weight_decay(grad, param, group), group["rho"], group["eps"]
        v, u = self.buffer(param, "square_avg"), self.buffer(param, "acc_delta")
        v += (1 - rho) * (grad * grad - v)
        direction = grad * ((u + eps) / (v + eps)) ** 0.5
        u += (1 - rho) * (direction * direction - u)
        param.data[...] -= group["lr"] * direction

"""Adadelta."""

from minidl.backend import Array
from minidl.optim.optimizer import Group, Optimizer, Params, with_weight_decay
from minidl.tensor import Tensor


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

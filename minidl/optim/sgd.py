"""Stochastic gradient descent."""

from minidl.core import Array, Tensor
from minidl.optim.optimizer import Group, Optimizer, Params, with_weight_decay


class SGD(Optimizer):
    """Gradient descent, with momentum as in Sutskever et al. (2013), "On the importance of
    initialization and momentum in deep learning".

        g = grad + weight_decay * param
        v = momentum * v + (1 - dampening) * g      at the first step, v = g
        param -= lr * v                             with `nesterov`, lr * (g + momentum * v)
    """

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
        direction = grad = with_weight_decay(grad, param, group)
        if momentum := group["momentum"]:
            dampening = group["dampening"] if "momentum_buffer" in self.state[param] else 0
            velocity = self.buffer(param, "momentum_buffer")
            velocity[...] = momentum * velocity + (1 - dampening) * grad
            direction = grad + momentum * velocity if group["nesterov"] else velocity
        param.data[...] -= group["lr"] * direction

"""Adam, and AdamW."""

from minidl.core import Array, Tensor
from minidl.optim.optimizer import Group, Optimizer, Params, with_weight_decay


class Adam(Optimizer):
    """Kingma and Ba (2015), "Adam: a method for stochastic optimization". At step t:

        g = grad + weight_decay * param
        m = beta1 * m + (1 - beta1) * g             the first moment
        v = beta2 * v + (1 - beta2) * g**2          the second moment
        param -= lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    `betas` are the moments' decay rates. The moments start at zero, and dividing by `1 - beta**t`
    corrects that bias.
    """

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
        lr, (beta1, beta2), t = group["lr"], group["betas"], self.state[param]["step"]
        if self._decay_is_decoupled:
            param.data[...] *= 1 - lr * group["weight_decay"]
        else:
            grad = with_weight_decay(grad, param, group)
        m, v = self.buffer(param, "exp_avg"), self.buffer(param, "exp_avg_sq")
        m[...] = beta1 * m + (1 - beta1) * grad
        v[...] = beta2 * v + (1 - beta2) * grad * grad
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        param.data[...] -= lr * m_hat / (v_hat**0.5 + group["eps"])


class AdamW(Adam):
    """Loshchilov and Hutter (2019), "Decoupled weight decay regularization".

    Adam, whose weight decay stays out of the moments: `param *= 1 - lr * weight_decay`.
    """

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

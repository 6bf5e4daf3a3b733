"""Solution 11: Adam's update."""

from typing import Any

import minidl
from minidl import Tensor
from minidl.backend import Array


class MyAdam(minidl.optim.Optimizer):
    def update(self, param: Tensor, grad: Array, group: dict[str, Any]) -> None:
        """Take one step, in place: `param.data -= ...`.

        `group` has "lr", "betas" and "eps". `self.state[param]["step"]` is t, which starts at 1.
        `self.buffer(param, name)` is an array that starts as zeros and lasts: `m[...] = ...`.
        """
        (beta1, beta2), t = group["betas"], self.state[param]["step"]
        m, v = self.buffer(param, "m"), self.buffer(param, "v")
        m[...] = beta1 * m + (1 - beta1) * grad
        v[...] = beta2 * v + (1 - beta2) * grad**2
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        param.data -= group["lr"] * m_hat / (v_hat**0.5 + group["eps"])

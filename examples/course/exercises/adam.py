"""Exercise 11: Adam's update.

Check it with: python examples/course/check.py adam
"""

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
        raise NotImplementedError

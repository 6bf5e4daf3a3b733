"""Exercise 12: dropout.

Check it with: python examples/course/check.py dropout
"""

import numpy as np

from minidl import Tensor


def dropout(x: Tensor, p: float, training: bool, rng: np.random.Generator) -> Tensor:
    """In training, zero each element with probability `p`, and scale the rest to keep the mean.

    Otherwise return `x`. `p` is at least 0, and below 1. `rng.random(x.shape)` is an array of
    numbers from 0 to 1. A Tensor times an array stays on the tape, so you need no backward.
    """
    raise NotImplementedError

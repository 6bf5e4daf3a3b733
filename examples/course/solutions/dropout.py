"""Solution 12: dropout."""

import numpy as np

from minidl import Tensor


def dropout(x: Tensor, p: float, training: bool, rng: np.random.Generator) -> Tensor:
    """In training, zero each element with probability `p`, and scale the rest to keep the mean.

    Otherwise return `x`. `p` is at least 0, and below 1. `rng.random(x.shape)` is an array of
    numbers from 0 to 1. A Tensor times an array stays on the tape, so you need no backward.
    """
    if not training:
        return x
    is_kept = rng.random(x.shape) >= p
    return x * is_kept / (1 - p)

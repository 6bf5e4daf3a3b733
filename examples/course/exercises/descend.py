"""Exercise 0: gradient descent.

Check it with: python examples/course/check.py descend
"""

from collections.abc import Callable, Iterable
from typing import Any

from minidl.backend import Array


def descend(
    w: Array, gradient: Callable[[Array, Any], Array], batches: Iterable[Any], lr: float
) -> Array:
    """The weights after one step for each of the `batches`. Leave the array `w` itself as it is.

    `w` is a vector of all the weights, and `gradient(w, batch)` is the loss's gradient there.
    """
    raise NotImplementedError

"""Solution 13: a residual block."""

from collections.abc import Callable

from minidl import Tensor
from minidl.nn import functional as F

Layer = Callable[[Tensor], Tensor]


def residual(x: Tensor, first: Layer, second: Layer) -> Tensor:
    """Send `x` through `first`, a ReLU and `second`, add `x` itself, and end with a ReLU.

    Both layers keep the shape. `F.relu` is the ReLU.
    """
    branch = second(F.relu(first(x)))
    return F.relu(x + branch)

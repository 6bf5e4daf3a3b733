"""Exercise 13: a residual block.

Check it with: python examples/course/check.py residual
"""

from collections.abc import Callable

from minidl import Tensor
from minidl.nn import functional as F  # noqa: F401 (you will need it)

Layer = Callable[[Tensor], Tensor]


def residual(x: Tensor, first: Layer, second: Layer) -> Tensor:
    """Send `x` through `first`, a ReLU and `second`, add `x` itself, and end with a ReLU.

    Both layers keep the shape. `F.relu` is the ReLU.
    """
    raise NotImplementedError

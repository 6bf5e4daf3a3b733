"""Exercise 12: augmentation, by moving each image a little.

Check it with: python examples/course/check.py shift
"""

import numpy as np  # noqa: F401 (you will need it)

from minidl.backend import Array


def shift(images: Array, moves: Array) -> Array:
    """New images `(N, C, H, W)` of the same dtype, each moved by its own `(down, right)`.

    `moves` is `(N, 2)`, and holds whole numbers. They may be zero or negative, and are smaller than
    `H` and `W` in size. What leaves the image is lost, and what comes in is 0.
    """
    raise NotImplementedError

"""Exercise 4: how much of the image one value sees.

Check it with: python examples/course/check.py receptive_field
"""


def receptive_field(layers: list[tuple[int, int]]) -> int:
    """The side, in pixels, of the square on which one value of the last layer depends.

    `layers` has each layer's `(kernel, stride)`, from the image onwards. A pool is a layer too.
    """
    raise NotImplementedError

"""Exercise 9: the scale of the first weights.

Check it with: python examples/course/check.py kaiming
"""

import math  # noqa: F401 (you will need it)


def kaiming_std(shape: tuple[int, ...]) -> float:
    """The standard deviation with which a layer and its ReLU keep the signal's mean square.

    `shape` is the weight's: `(outputs, inputs)`, or `(filters, channels, *kernel_size)`.
    """
    raise NotImplementedError

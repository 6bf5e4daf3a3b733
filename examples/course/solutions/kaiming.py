"""Solution 9: the scale of the first weights."""

import math


def kaiming_std(shape: tuple[int, ...]) -> float:
    """The standard deviation with which a layer and its ReLU keep the signal's mean square.

    `shape` is the weight's: `(outputs, inputs)`, or `(filters, channels, *kernel_size)`.
    """
    fan_in = math.prod(shape[1:])
    return math.sqrt(2 / fan_in)

"""Which input elements each output element reads when an axis changes its length.

Interpolation and adaptive pooling are both a weighted sum of a few elements along each axis.
They differ only in their table of taps.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl._support.forking import cached_property


@dataclass(frozen=True, eq=False)
class Taps:
    """`output[i] = sum(weights[i, t] * input[indices[i, t]] for t)`, for an input of length `size`.

    Both tables are `(output size, taps)`. A weight of zero marks an unused tap.
    """

    size: int
    indices: NDArray[Any]
    weights: NDArray[Any]

    def __post_init__(self) -> None:
        self.indices.flags.writeable = self.weights.flags.writeable = False

    @property
    def growth(self) -> float:
        """The output's length over the input's."""
        return len(self.indices) / self.size

    @cached_property
    def transposed(self) -> "Taps":
        """The taps of the gradient: each input element reads the outputs that read it."""
        readers: list[list[tuple[int, float]]] = [[] for _ in range(self.size)]
        for output, tap in zip(*np.nonzero(self.weights), strict=True):
            readers[self.indices[output, tap]].append((output, self.weights[output, tap]))
        indices = np.zeros((self.size, max(map(len, readers))), np.int64)
        weights = np.zeros(indices.shape)
        for index, outputs in enumerate(readers):
            for tap, (output, weight) in enumerate(outputs):
                indices[index, tap], weights[index, tap] = output, weight
        return Taps(len(self.indices), indices, weights)


def nearest(size: int, new_size: int, factor: float | None) -> Taps:
    """Each output element copies the input element that its left edge falls in."""
    outputs = np.arange(new_size)
    if factor is None:
        indices = outputs * size // new_size
    else:  # in floats 33 / 1.1 falls just short of 30, so nudge it over the edge
        indices = (outputs / factor * (1 + 1e-12)).astype(np.int64)
    return Taps(size, np.minimum(indices[:, None], size - 1), np.ones((new_size, 1)))


def linear(size: int, new_size: int, factor: float | None, align_corners: bool) -> Taps:
    """Each output element blends the two input elements whose centres lie around its own."""
    outputs = np.arange(new_size)
    if align_corners or new_size == size:
        centres = outputs * (size - 1) / max(new_size - 1, 1)
    else:
        centres = (outputs + 0.5) / (factor or new_size / size) - 0.5
    centres = centres.clip(0, size - 1)
    left = centres.astype(np.int64)
    right, fraction = np.minimum(left + 1, size - 1), centres - left
    return Taps(size, np.stack([left, right], axis=1), np.stack([1 - fraction, fraction], axis=1))


def cubic(size: int, new_size: int, factor: float | None, align_corners: bool) -> Taps:
    """Each output element blends four input elements, by the cubic kernel of Keys (1981)."""
    outputs = np.arange(new_size)[:, None]
    if align_corners:
        centres = outputs * (size - 1) / max(new_size - 1, 1)
    else:
        centres = (outputs + 0.5) / (factor or new_size / size) - 0.5
    indices = np.floor(centres).astype(np.int64) + np.arange(-1, 3)
    d, a = abs(indices - centres), -0.75  # the distances, and PyTorch's and OpenCV's sharpness
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    return Taps(size, indices.clip(0, size - 1), weights)


def adaptive(size: int, new_size: int) -> Taps:
    """Output `i` sums from `floor(i * size / new_size)` to `ceil((i + 1) * size / new_size)`.

    A window shorter than the longest repeats its last element, with weight zero.
    """
    outputs = np.arange(new_size)[:, None]
    start, stop = outputs * size // new_size, -(-(outputs + 1) * size // new_size)
    indices = start + np.arange((stop - start).max())
    return Taps(size, np.minimum(indices, stop - 1), (indices < stop).astype(np.float64))

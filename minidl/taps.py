"""Which input cells each output cell reads when an axis changes its length.

Interpolation and adaptive pooling are both a weighted sum of a few cells along each axis.
They differ only in their table of taps.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Taps:
    """`output[i] = sum(weights[i, t] * input[cells[i, t]] for t)`, for an input of `size` cells.

    Both tables are `(output size, taps)`. A weight of zero marks an unused tap.
    """

    size: int
    cells: NDArray[Any]
    weights: NDArray[Any]

    @property
    def growth(self) -> float:
        """The output's length over the input's."""
        return len(self.cells) / self.size

    @functools.cached_property
    def transposed(self) -> "Taps":
        """The taps of the gradient: each input cell reads the outputs that read it."""
        readers: list[list[tuple[int, float]]] = [[] for _ in range(self.size)]
        for output, tap in zip(*np.nonzero(self.weights), strict=True):
            readers[self.cells[output, tap]].append((output, self.weights[output, tap]))
        cells = np.zeros((self.size, max(map(len, readers))), np.int64)
        weights = np.zeros(cells.shape)
        for cell, outputs in enumerate(readers):
            for tap, (output, weight) in enumerate(outputs):
                cells[cell, tap], weights[cell, tap] = output, weight
        return Taps(len(self.cells), cells, weights)


@functools.lru_cache(maxsize=256)
def nearest(size: int, new_size: int, factor: float | None) -> Taps:
    """Each output cell copies the input cell that its left edge falls in."""
    outputs = np.arange(new_size)
    if factor is None:
        cells = outputs * size // new_size
    else:  # in floats 33 / 1.1 falls just short of 30, so nudge it over the edge
        cells = (outputs / factor * (1 + 1e-12)).astype(np.int64)
    return Taps(size, np.minimum(cells, size - 1)[:, None], np.ones((new_size, 1)))


@functools.lru_cache(maxsize=256)
def linear(size: int, new_size: int, factor: float | None, align_corners: bool) -> Taps:
    """Each output cell blends the two input cells whose centres lie around its own."""
    outputs = np.arange(new_size)
    if align_corners or new_size == size:
        centres = outputs * (size - 1) / max(new_size - 1, 1)
    else:
        centres = (outputs + 0.5) / (factor or new_size / size) - 0.5
    centres = centres.clip(0, size - 1)
    left = centres.astype(np.int64)
    right, share = np.minimum(left + 1, size - 1), centres - left
    return Taps(size, np.stack([left, right], axis=1), np.stack([1 - share, share], axis=1))


@functools.lru_cache(maxsize=256)
def adaptive(size: int, new_size: int) -> Taps:
    """Output cell `i` sums from `floor(i * size / new_size)` to `ceil((i + 1) * size / new_size)`.

    A window shorter than the longest repeats its last cell, with weight zero.
    """
    outputs = np.arange(new_size)[:, None]
    start, stop = outputs * size // new_size, -(-(outputs + 1) * size // new_size)
    cells = start + np.arange((stop - start).max())
    return Taps(size, np.minimum(cells, stop - 1), (cells < stop).astype(np.float64))

"""Views: arrays that say by their strides where their elements lie in a variable.

So a transpose, a slice, a broadcast and most reshapes need no instruction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from minidl.backend.program import Variable
from minidl.core import Array, Shape


@dataclass(eq=False)
class View(Variable):
    """Element `(i, j, ...)` is `base[offset + i * strides[0] + j * strides[1] + ...]`.

    NumPy works these out, on an `array` that lies in the same way and whose elements nobody needs.
    """

    base: Any = None  # a Variable
    array: Array = None
    offset: int = 0
    length = 0  # as an Expression

    @property
    def strides(self) -> Shape:
        """In elements."""
        return tuple(step // self.array.itemsize for step in self.array.strides)

    @property
    def order(self) -> Shape:
        """The first axis, and then the others from the slowest in memory to the fastest."""
        return 0, *sorted(range(1, len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_repeated(self) -> bool:
        """Whether broadcasting shows an element in several places."""
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))

    def is_dense(self, order: Shape) -> bool:
        """Whether its axes lie in `order`, without gaps."""
        return bool(self.array.transpose(order).flags.c_contiguous)

    def showing(self, array: Array) -> Self:
        """The View for a NumPy view of our `array`."""
        moved = (array.ctypes.data - self.array.ctypes.data) // array.itemsize
        return replace(self, shape=array.shape, array=array, offset=self.offset + moved)

    def broadcast(self, shape: Shape) -> Self:
        """Repeated to fill `shape`."""
        return self.showing(np.broadcast_to(self.array, shape))

    def __getitem__(self, key: Any) -> Self:
        return self.showing(self.array[key])


def channels_last(x: Any) -> Shape:
    """The order `(N, *size, C)`, in which the kernels of layers take `(N, C, *size)`."""
    return (0, *range(2, len(x.shape)), 1)[: len(x.shape)]


def turning_order(shape: Sequence[Any], steps: Array) -> tuple[list[Any], Array]:
    """The sizes and the `steps` of a copy's two sides, with each side's fastest axis last."""
    costs = np.where([n == 1 for n in shape], np.inf, np.where(steps, abs(steps), 1 << 62))
    column = int(costs[1].argmin())
    plane, row = sorted({0, 1, 2} - {column}, key=lambda axis: -costs[0, axis])
    return [shape[plane], shape[row], shape[column]], steps[:, [plane, row, column]]


def merged_axes(views: Sequence[View], order: Sequence[int]) -> list[tuple[int, list[int]]]:
    """The fewest loops that go through views of one shape: each a length, and the views' steps.

    The outermost loop is over the first axis, even if that has length one.
    """
    loops: list[tuple[int, list[int]]] = []
    for axis in order:
        length, steps = views[0].shape[axis], [x.strides[axis] for x in views]
        if loops and length == 1:
            continue
        if loops and loops[-1][1] == [length * step for step in steps]:
            length *= loops.pop()[0]
        loops.append((length, steps))
    return loops

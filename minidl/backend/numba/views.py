"""Views: arrays that say by their strides where their elements lie in a variable, as NumPy's do.

So a transpose, a slice, a broadcast and most reshapes need no instruction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidl.backend.program import Variable
from minidl.core import Array, Shape


@dataclass(eq=False)
class View(Variable):
    """Element `(i, j, ...)` is `base[offset + i * strides[0] + j * strides[1] + ...]`."""

    base: Any = None  # a Variable
    offset: int = 0
    strides: Shape = ()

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
        steps = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(n == 1 or step == wanted for n, step, wanted in steps)

    def transposed(self, axes: Sequence[int]) -> View:
        """`self.transpose(axes)`."""
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> View:
        """`np.broadcast_to(self, shape)`."""
        steps = [step * (n > 1) for n, step in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(steps)), *steps))

    def indexed(self, key: Sequence[Any]) -> View:
        """`self[key]`, for integers, slices, None and `...`."""
        parts = list(key) if ... in key else [*key, ...]
        whole = [slice(None)] * (len(self.shape) + 1 - len(parts) + parts.count(None))
        parts[parts.index(...) : parts.index(...) + 1] = whole
        old, new, offset = zip(self.shape, self.strides, strict=True), [], self.offset
        for part in parts:
            length, step = (1, 0) if part is None else next(old)
            picked = range(length) if part is None else range(length)[part]
            if isinstance(picked, range):
                new.append((len(picked), step * picked.step))
                picked = picked.start
            offset += picked * step
        shape, strides = zip(*new, strict=True)
        return replace(self, shape=shape, strides=strides, offset=offset)

    def reshaped(self, shape: Shape) -> View | None:
        """`self.reshape(shape)`, or None if that needs a copy."""
        runs, strides = merged_axes([self], range(len(self.shape))), []
        length, step = 1, 1
        for n in reversed(shape):  # each new axis takes its share of one run
            if length == 1 < n:
                length, (step,) = runs.pop()
            if length % n:
                return None
            strides.append(step)
            length, step = length // n, step * n
        return replace(self, shape=shape, strides=tuple(strides[::-1]))


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of an array without gaps, whose axes lie in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def row_major(x: Any) -> Shape:
    """NumPy's usual order of the axes of `x`."""
    return tuple(range(len(x.shape)))


def channels_last(x: Any) -> Shape:
    """The order `(N, *size, C)`, in which the kernels of layers take `(N, C, *size)`."""
    return (0, *range(2, len(x.shape)), 1)[: len(x.shape)]


def turning_order(shape: Sequence[Any], steps: Array) -> tuple[list[int], Array]:
    """For a copy whose two sides have `steps`: the axes with the fastest of each side last."""
    costs = np.where([n == 1 for n in shape], np.inf, np.where(steps, abs(steps), 1 << 62))
    column = int(costs[1].argmin())
    plane, row = sorted({0, 1, 2} - {column}, key=lambda axis: -costs[0, axis])
    return [plane, row, column], steps[:, [plane, row, column]]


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

"""Cuts work into blocks that fit in cache."""

from collections.abc import Callable

from minidl.backend.base import Array
from minidl.shapes import ceil_div

BLOCK_BYTES = 1 << 22


def in_blocks(
    work: Callable[[slice], Array], count: int, item_bytes: int, block_bytes: int = 0
) -> Array:
    """Call `work(items)` on even slices that cover `count` items of `item_bytes` each.

    If `work` returns new arrays, the result is their sum.
    """
    size = ceil_div(count, ceil_div(count, max(1, (block_bytes or BLOCK_BYTES) // item_bytes)))
    total = work(slice(0, size))
    for first in range(size, count, size):
        if (term := work(slice(first, min(first + size, count)))) is not None:
            total += term
    return total

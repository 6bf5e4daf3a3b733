"""Cuts work into blocks that fit in cache."""

from collections.abc import Callable

from minidl.backend.cpu.threads import get_num_threads, run_parts
from minidl.core import Array, ceil_div

BLOCK_BYTES = 1 << 22
THREAD_BYTES = 1 << 20  # with less, a thread would spend its time waiting for the GIL


def in_blocks(
    work: Callable[[slice], Array], count: int, item_bytes: int, block_bytes: int = 0
) -> Array:
    """Call `work(items)` on even slices that cover `count` items of `item_bytes` each.

    If `work` returns new arrays, the result is their sum.
    """
    first, *others = _even_slices(count, (block_bytes or BLOCK_BYTES) // item_bytes)
    total = work(first)
    for items in others:
        if (term := work(items)) is not None:
            total += term
    return total


def in_threads(work: Callable[[slice], object], count: int, item_bytes: int) -> None:
    """Call `work(items)` on such slices, which the threads divide among them."""
    slices = _even_slices(count, THREAD_BYTES // item_bytes)
    threads = min(get_num_threads(), len(slices))

    def take_turns(thread: int) -> None:
        for items in slices[thread::threads]:
            work(items)

    run_parts(take_turns, threads)


def _even_slices(count: int, most: int) -> list[slice]:
    """The fewest slices of up to `most` items, but at least one item, that cover `count`."""
    size = ceil_div(count, ceil_div(count, max(1, most)))
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]

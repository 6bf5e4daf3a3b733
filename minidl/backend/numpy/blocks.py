"""Cuts work into a chunk for each thread, and each chunk into blocks that fit in cache.

The cuts depend only on the sizes and on the number of threads, so results repeat bit for bit.
"""

from collections.abc import Callable

from minidl.backend.base import Array
from minidl.backend.cpu.threads import get_num_threads, run_parts
from minidl.shapes import ceil_div

BLOCK_BYTES = 1 << 22
CHUNK_BYTES = 1 << 22  # for less work than this, waking a thread costs more than it saves
HEAD_START_BYTES = 1 << 19  # what the calling thread gets done while the others wake up
PRODUCTS_A_BYTE = 8  # the multiply-adds that a core does in the time that it streams one byte


def in_blocks(
    work: Callable[[slice], Array],
    count: int,
    item_bytes: int,
    block_bytes: int | None = None,
    products: int = 0,
) -> Array:
    """Call `work(items)` on slices that cover `count` items.

    Each item touches `item_bytes`, and may also take some `products` (multiply-adds). If `work`
    returns new arrays, the result is their sum.
    """
    block_bytes = block_bytes or BLOCK_BYTES
    cost = count * (item_bytes + products // PRODUCTS_A_BYTE)
    threads = max(1, min(get_num_threads(), count, cost // CHUNK_BYTES))
    if count == 1 or (threads == 1 and count * item_bytes <= block_bytes):
        return work(slice(0, count))
    lead = min(round(count * HEAD_START_BYTES / cost), count - threads)
    edges = [0, *(lead + (count - lead) * (thread + 1) // threads for thread in range(threads))]
    per_block = max(1, block_bytes // item_bytes)

    def run_chunk(thread: int) -> Array:
        start, stop = edges[thread : thread + 2]
        size = ceil_div(stop - start, ceil_div(stop - start, per_block))  # even blocks
        total = None
        for first in range(start, stop, size):
            total = _add(total, work(slice(first, min(first + size, stop))))
        return total

    total = None
    for chunk in run_parts(run_chunk, threads):
        total = _add(total, chunk)
    return total


def in_chunks(work: Callable[[slice], Array], count: int, item_bytes: int) -> Array:
    """Like `in_blocks`, with one block for each thread: for work that needs no scratch memory."""
    return in_blocks(work, count, item_bytes, count * item_bytes)


def _add(total: Array, term: Array) -> Array:
    if total is None:
        return term
    total += term
    return total

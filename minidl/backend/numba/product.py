"""A matrix product whose left matrix is never built.

Entry `(i, k)` of im2col's matrix is `x[start of window i + offset of element k]`. Given those two
tables, the product can read the image itself. Six rows of the result, each two registers wide,
stay in registers while `k` runs.
"""

import numpy as np

from minidl.backend.base import Array
from minidl.backend.numba.jit import kernel
from minidl.backend.numba.lanes import WIDTH, double, load, multiply_add, repeat, single, store

ALL = 2 * WIDTH  # a count that covers every lane
DEPTH = 6144 // (2 * WIDTH)  # rows of the right matrix at a time: 24 KB, for the first-level cache


@kernel
def new_panel() -> Array:
    """Scratch memory for `add_product`, starting on a cache line."""
    memory = np.empty(DEPTH * 2 * WIDTH + 16, np.float32)
    return memory[(16 - memory.ctypes.data // 4 % 16) % 16 :]


@kernel
def add_product(
    a: Array,
    rows: Array,
    elements: Array,
    b: Array,
    b_step: int,
    width: int,
    out: Array,
    out_rows: Array,
    initial: Array,
    panel: Array,
) -> None:
    """`out[out_rows[i] + j] += sum(a[rows[i] + elements[k]] * b[k * b_step + j] for k)`.

    `j` is below `width`. Unless `initial` is empty, the sums are added to `initial[j]`, and `out`
    is overwritten.
    """
    chunks = -(-len(elements) // DEPTH)
    depth = -(-len(elements) // chunks)
    for k in range(0, len(elements), depth):
        some = elements[k : k + depth]
        for j in range(0, width, 2 * WIDTH):
            start = initial[j:] if k == 0 else initial[:0]
            rest = a, rows, some, b[k * b_step + j :], b_step, width - j, out[j:], out_rows
            if width - j > WIDTH:
                _tiles(double(0), 2 * WIDTH, *rest, start, panel)
            else:
                _tiles(single(0), WIDTH, *rest, start, panel)


@kernel
def _tiles(
    zero: Array,
    lanes: int,
    a: Array,
    rows: Array,
    elements: Array,
    b: Array,
    b_step: int,
    width: int,
    out: Array,
    out_rows: Array,
    initial: Array,
    panel: Array,
) -> None:
    """The first `lanes` columns of `add_product`."""
    for k in range(len(elements)):  # a dense copy of these columns, which every tile will read
        store(load(zero, b, k * b_step, width), panel, k * lanes, ALL)
    overwrites, last = len(initial) > 0, len(rows) - 1
    start = load(zero, initial, 0, width) if overwrites else zero
    # Whole vectors are stored fastest. Where narrow rows follow each other without a gap, the next
    # rows overwrite what a whole vector spills.
    last_whole = last if width >= lanes else last - lanes if width == b_step else -1

    for i in range(0, len(rows), 6):
        # A last tile that is short computes its last row several times, and stores it once.
        r0, r1, r2 = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)]
        r3, r4, r5 = rows[min(i + 3, last)], rows[min(i + 4, last)], rows[min(i + 5, last)]
        s0 = s1 = s2 = s3 = s4 = s5 = start
        for k in range(len(elements)):
            element, right = elements[k], load(zero, panel, k * lanes, ALL)
            s0 = multiply_add(repeat(zero, a, r0 + element), right, s0)
            s1 = multiply_add(repeat(zero, a, r1 + element), right, s1)
            s2 = multiply_add(repeat(zero, a, r2 + element), right, s2)
            s3 = multiply_add(repeat(zero, a, r3 + element), right, s3)
            s4 = multiply_add(repeat(zero, a, r4 + element), right, s4)
            s5 = multiply_add(repeat(zero, a, r5 + element), right, s5)
        sums = s0, s1, s2, s3, s4, s5
        if i + 5 <= last and width >= lanes and not overwrites:
            for row in range(6):
                position = out_rows[i + row]
                store(sums[row] + load(zero, out, position, ALL), out, position, ALL)
        elif i + 5 <= last_whole and overwrites:
            for row in range(6):
                store(sums[row], out, out_rows[i + row], ALL)
        else:
            for row in range(6):
                if i + row <= last:
                    position, total = out_rows[i + row], sums[row]
                    total = total if overwrites else total + load(zero, out, position, width)
                    store(total, out, position, width)

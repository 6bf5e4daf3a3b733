"""A convolution's two gradients, when most of the incoming gradient is zero.

Behind a 2x2 max pool, at least three quarters of it are. We list the other values, and multiply
only those. That is exact as long as the other operand is finite, since zero times NaN is NaN.
"""

from minidl.backend.numba.intrinsics import at, lowest_bit, on_stack
from minidl.backend.numba.jit import Floats, Ints, Kernel
from minidl.backend.numba.lanes import filled, load, multiply_add, nonzero_bits, store, total, zeros

PIECE = 192  # windows at a time, so that their pixels stay in the first-level cache
GROUP = 64  # filters at a time: the bits of one integer
CAPACITY = PIECE * GROUP
Layout = tuple[Ints, Ints, int, int]  # where windows start, where their runs start, and their sizes


def poison(x: Floats, count: int, out: Floats) -> None:
    """`out[0]` is NaN if one of `x` is not finite, and otherwise zero."""
    zero = sums = zeros(GROUP)
    for i in range(0, count, GROUP):
        sums = multiply_add(load(zero, x, i, count - i), zero, sums)
    out[0] = total(sums)


def sparse_products(by_window: bool, lanes: int) -> Kernel:
    """The input's gradient if `by_window`, or else the weight's, `lanes` columns at a time."""

    def sparse_product(
        grads: tuple[Floats, int, int], layout: Layout, image: Floats, weight: Floats, nan: Floats
    ) -> None:
        """Add to each window of `image` its filters' weights `(F, K * C)`, or the reverse."""
        (grad, windows, filters), (starts, runs, run_count, run_length) = grads, layout
        zero, none, depth = zeros(lanes), zeros(GROUP), run_count * run_length
        values, places = on_stack(grad, CAPACITY), on_stack(starts, CAPACITY)
        lengths, room = on_stack(starts, PIECE), GROUP if by_window else PIECE
        source, target = (weight, image) if by_window else (image, weight)
        for top in range(0, windows, PIECE):
            for left in range(0, filters, GROUP):
                height, width = min(PIECE, windows - top), min(GROUP, filters - left)
                lists = height if by_window else width
                for i in range(lists):
                    lengths[i] = 0
                # If the other operand is not finite, the zeros count too.
                zeros_too = (-1 if width == GROUP else (1 << width) - 1) if nan[0] else 0
                for window in range(height):
                    row = at(grad, (top + window) * filters + left)
                    bits = nonzero_bits(load(none, row, 0, width)) | zeros_too
                    while bits:
                        f = lowest_bit(bits)
                        bits &= bits - 1
                        i = window if by_window else f
                        entry = i * room + lengths[i]
                        values[entry] = row[f]
                        places[entry] = (left + f) * depth if by_window else starts[top + window]
                        lengths[i] += 1

                for run in range(run_count):
                    for j in range(0, run_length, lanes):
                        in_image, in_weight = runs[run] + j, run * run_length + j
                        read = at(source, in_weight if by_window else in_image)
                        count = run_length - j
                        for i in range(lists):
                            sums = zero
                            for entry in range(i * room, i * room + lengths[i]):
                                row_of = load(zero, read, places[entry], count)
                                sums = multiply_add(filled(zero, values[entry]), row_of, sums)
                            if by_window:
                                position = starts[top + i] + in_image
                            else:
                                position = (left + i) * depth + in_weight
                            sums = sums + load(zero, target, position, count)
                            store(sums, target, position, count)

    return sparse_product

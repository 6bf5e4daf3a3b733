"""Kernels that make each pixel from a few others, with the lanes over the channels.

Row `i` of a table `(pixels, taps)` lists where output pixel `i` reads, with -1 for padding.
"""

from minidl.backend.numba import lanes as simd
from minidl.backend.numba.intrinsics import at, is_given
from minidl.backend.numba.jit import End, Floats, Ints, Kernel
from minidl.backend.numba.lanes import WIDTH, at_least, filled, load, store, zeros

# The images, their channels, the input, its step by image, the table, and the table's two sizes
Source = tuple[int, int, Floats, int, Ints, int, int]


def sum_pixels(source: Source, y: Floats) -> None:
    """Pooling by sums, upsampling, and sums along an axis. In float32 a long one would drift."""
    images, channels, x, x_step, table, pixels, taps = source
    zero = zeros(WIDTH)
    for n in range(images):
        for c in range(0, channels, WIDTH):
            image, out = at(x, n * x_step + c), at(y, n * pixels * channels + c)
            for pixel in range(pixels):
                sums = simd.widened(zero)
                for tap in range(pixel * taps, (pixel + 1) * taps):
                    if table[tap] >= 0:
                        sums = sums + simd.widened(load(zero, image, table[tap], channels - c))
                store(simd.narrowed(sums), out, pixel * channels, channels - c)


def max_pool(source: Source, offsets: Floats, has_relu: int, y: Floats, argmax: Floats) -> None:
    """This table repeats a real pixel in place of padding. `offsets` numbers its entries."""
    images, channels, x, x_step, table, pixels, taps = source
    zero = zeros(WIDTH)
    floor = simd.floor_of(zero, has_relu)
    for n in range(images):
        for c in range(0, channels, WIDTH):
            image, count = at(x, n * x_step + c), channels - c
            for pixel in range(pixels):
                row = pixel * taps
                best, where = load(zero, image, table[row], count), filled(zero, offsets[row])
                for tap in range(row + 1, row + taps):
                    value = load(zero, image, table[tap], count)
                    where = simd.if_beats(value, best, filled(zero, offsets[tap]), where)
                    best = simd.if_beats(value, best, value, best)
                position = (n * pixels + pixel) * channels + c
                store(at_least(best, floor), y, position, count)
                store(where, argmax, position, count)


def max_pool_grad(source: Source, offsets: Floats, argmax: Floats, x: Floats) -> None:
    """The table lists each pixel's windows, and `offsets` which offset it has in each."""
    images, channels, grad, grad_step, table, pixels, taps = source
    zero = zeros(WIDTH)
    for n in range(images):
        for c in range(0, channels, WIDTH):
            start, count = n * grad_step + c, channels - c
            for pixel in range(pixels):
                sums = zero
                for tap in range(pixel * taps, (pixel + 1) * taps):
                    if table[tap] >= 0:
                        value = load(zero, grad, start + table[tap], count)
                        where = load(zero, argmax, start + table[tap], count)
                        sums = sums + simd.if_equal(where, filled(zero, offsets[tap]), value, zero)
                store(sums, x, (n * pixels + pixel) * channels + c, count)


def depthwise_convs(lanes: int) -> Kernel:
    """Convolution in which each channel has one filter of its own, and its input's gradient."""

    def depthwise(source: Source, weight: Floats, end: End, y: Floats) -> None:
        """The weight is `(taps, C)`."""
        images, channels, x, x_step, table, pixels, taps = source
        zero = zeros(lanes)
        bias, floor = end[0], simd.floor_of(zero, end[1])
        for n in range(images):
            for c in range(0, channels, lanes):
                image, count = at(x, n * x_step + c), channels - c
                shift = load(zero, bias, c, count) if is_given(bias) else zero
                for pixel in range(pixels):
                    sums = shift
                    for tap in range(taps):
                        place = table[pixel * taps + tap]
                        if place >= 0:
                            factor = load(zero, weight, tap * channels + c, count)
                            sums = simd.multiply_add(load(zero, image, place, count), factor, sums)
                    store(at_least(sums, floor), y, (n * pixels + pixel) * channels + c, count)

    return depthwise


def depthwise_weight_grads(lanes: int) -> Kernel:
    """The gradient of that convolution's weight."""

    def depthwise_weight_grad(source: Source, grad: Floats, totals: Floats) -> None:
        """Add to `totals`, which is `(taps, C)`."""
        images, channels, x, x_step, table, pixels, taps = source
        zero = zeros(lanes)
        for n in range(images):
            for c in range(0, channels, lanes):
                image, grads = at(x, n * x_step + c), at(grad, n * pixels * channels + c)
                for tap in range(taps):
                    even, odd, count = zero, zero, channels - c  # two sums hide their latency
                    for pixel in range(pixels):
                        place = table[pixel * taps + tap]
                        if place >= 0:
                            factor = load(zero, grads, pixel * channels, count)
                            value = load(zero, image, place, count)
                            even, odd = odd, simd.multiply_add(value, factor, even)
                    position = tap * channels + c
                    store(even + odd + load(zero, totals, position, count), totals, position, count)

    return depthwise_weight_grad

"""Convolution in which each channel has one filter of its own, on dense `(N, *size, C)`.

That is no matrix product worth the name: each kernel cell scales a slice of the images.
"""

import numpy as np

from minidl.backend.base import Array
from minidl.backend.tuned.blocks import in_blocks
from minidl.backend.tuned.memory import empty
from minidl.window import Shape, Window

BLOCK_BYTES = 1 << 20  # every cell passes over the block again, so it should stay close


def applies(channels: int, filters: int, groups: int) -> bool:
    """Whether a convolution is of this kind."""
    return 1 < groups == channels == filters


def conv(x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
    """`(N, *I, C)` to `(N, *O, C)`."""
    return _scale_and_add(x, weight, bias, window.output_size, window.overlaps)


def conv_input_grad(grad: Array, weight: Array, window: Window) -> Array:
    """`(N, *O, C)` to `(N, *I, C)`."""
    routes = tuple((positions, windows) for windows, positions in window.overlaps)
    return _scale_and_add(grad, weight, None, window.input_size, routes)


def conv_weight_grad(x: Array, grad: Array, window: Window) -> Array:
    """The weight's gradient, `(C, 1, *kernel)`."""

    def block(images: slice) -> Array:
        cells = []
        for windows, positions in window.overlaps:
            products = np.einsum("n...,n...->...", x[images, *positions], grad[images, *windows])
            cells.append(products.reshape(-1, x.shape[-1]).sum(axis=0))
        return np.stack(cells, axis=1)

    total = in_blocks(block, len(x), x[0].nbytes + grad[0].nbytes, BLOCK_BYTES)
    return total.reshape(-1, 1, *window.kernel_size)


def _scale_and_add(
    source: Array,
    weight: Array,
    start: Array | None,
    size: Shape,
    routes: tuple[tuple[tuple[slice, ...], tuple[slice, ...]], ...],
) -> Array:
    """For each cell and its `(to, of)` in `routes`: `result[to] += weight[cell] * source[of]`."""
    result = empty((len(source), *size, len(weight)), source.dtype)
    # Repeated along an image row, the weights let NumPy run through whole rows.
    taps = weight.reshape(len(weight), 1, -1).T.repeat(size[-1], axis=1)  # (K, W, C)

    def block(images: slice) -> None:
        result[images] = 0 if start is None else np.tile(start, (size[-1], 1))
        for tap, (to, of) in zip(taps, routes, strict=True):
            cells, total = source[images, *of], result[images, *to]
            total += np.multiply(cells, tap[: cells.shape[-2]], out=empty(cells.shape, cells.dtype))

    in_blocks(block, len(source), source[0].nbytes + 2 * result[0].nbytes, BLOCK_BYTES)
    return result

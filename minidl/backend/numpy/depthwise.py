"""Convolution in which each channel has one filter of its own, on dense `(N, *size, C)`.

That is no matrix product worth the name, so einsum multiplies and adds. It is fast only along a
long last axis. So the last spatial axis, W, is joined to the channels, and the weights are repeated
to match. O stands for the output's other axes.
"""

from collections.abc import Callable

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu import layout, mirror
from minidl.backend.cpu.blocks import in_blocks
from minidl.backend.cpu.memory import empty
from minidl.window import Window

BLOCK_BYTES = 1 << 21  # every element passes over the block again, so it should stay close


def applies(channels: int, filters: int, groups: int) -> bool:
    """Whether a convolution is of this kind."""
    return 1 < groups == channels == filters


def conv(x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
    """`(N, *I, C)` to `(N, *O, W, C)`."""
    y = empty((len(x), *window.output_size, len(weight)), x.dtype)
    taps, kernel = _taps(weight, window), "ijk"[: window.rank]
    biases = None if bias is None else layout.for_each_pixel(bias, y)

    def block(images: slice) -> None:
        lines = layout.lines(y[images])
        np.einsum(f"...{kernel}w,{kernel}w->...w", _elements(x[images], window), taps, out=lines)
        if biases is not None:
            rows = y[images].reshape(-1, len(biases))
            rows += biases

    _in_blocks(block, y, window)
    return y


def conv_weight_grad(x: Array, grad: Array, window: Window) -> Array:
    """The weight's gradient, `(C, 1, *kernel)`."""
    axes = "nzy"[: window.rank]

    def block(images: slice) -> Array:
        elements, lines = _elements(x[images], window), layout.lines(grad[images])
        by_element = [elements[..., *element, :] for element in np.ndindex(window.kernel_size)]
        return np.stack(
            [np.einsum(f"{axes}w,{axes}w->w", element, lines) for element in by_element]
        )

    total = _in_blocks(block, grad, window)  # (K, W*C)
    total = total.reshape(window.cells, -1, x.shape[-1]).sum(axis=1)
    return total.T.reshape(-1, 1, *window.kernel_size)


def conv_input_grad(grad: Array, weight: Array, window: Window) -> Array:
    """`(N, *O, W, C)` to `(N, *I, C)`."""
    if mirror.exists(window):
        return conv(grad, mirror.flipped(weight), None, mirror.of_window(window))
    x = empty((len(grad), *window.input_size, len(weight)), grad.dtype)
    taps = _taps(weight, window).reshape(window.cells, 1, -1)

    def block(images: slice) -> None:
        elements = empty((window.cells, *grad[images].shape), grad.dtype)
        lines = grad[images].reshape(-1, taps.shape[-1])
        np.multiply(lines, taps, out=elements.reshape(window.cells, *lines.shape))
        layout.fold(x[images], elements, window)

    in_blocks(block, len(x), (window.cells + 1) * grad[0].nbytes)
    return x


def _in_blocks(block: Callable[[slice], Array], outputs: Array, window: Window) -> Array:
    """Each element costs a pass, but only with a stride does it take memory."""
    copies, nbytes = 1 if window.stride[-1] == 1 else window.cells, outputs[0].nbytes
    block_bytes = BLOCK_BYTES * window.cells // copies
    return in_blocks(block, len(outputs), window.cells * nbytes, block_bytes)


def _elements(images: Array, window: Window) -> Array:
    """`(n, *O, *kernel, W*C)`: a view if the stride along W is one, and otherwise a copy."""
    elements = np.moveaxis(
        layout.windows_of(layout.padded(images, window), window), window.rank, -2
    )
    return layout.lines(elements if window.stride[-1] == 1 else layout.gathered(elements))


def _taps(weight: Array, window: Window) -> Array:
    """`(C, 1, *kernel)` as `(*kernel, W*C)`."""
    return np.tile(np.moveaxis(weight[:, 0], 0, -1), window.output_size[-1])

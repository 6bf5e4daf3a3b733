"""Exercise 15: convolution in channels-last memory, one block of images at a time.

Check it with: python examples/course/check.py blocked_conv
"""

import numpy as np  # noqa: F401 (you will need it)

import minidl
from minidl.backend import Array
from minidl.core.window import Window


class MyBackend(minidl.Backend):
    block = 8  # images per matrix product; the checker tries other values

    def conv(
        self, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        """`(N, C, H, W)` with `(F, C, kH, kW)` and perhaps `(F,)` gives `(N, F, oH, oW)`.

        For each `self.block` images, build one matrix with a row of `kH * kW * C` values for each
        window, and call `self.matmul` once. Fill an array `(N, oH, oW, F)`, and return a
        transposed view of it.

        For each kernel offset, `window.overlaps` holds two pairs of slices `(windows, positions)`:
        in `rows[:, *windows]` that offset sees `images[:, *positions]`, and elsewhere padding.
        """
        if groups != 1 or window.rank != 2:
            return super().conv(x, weight, bias, window, groups)
        raise NotImplementedError

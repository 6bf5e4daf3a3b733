"""Solution 15: convolution in channels-last memory, one block of images at a time."""

import numpy as np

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
        images = x.transpose(0, 2, 3, 1)  # (N, H, W, C)
        filters = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))  # (kH*kW*C, F)
        y: Array = np.empty((len(x), *window.output_size, len(weight)), x.dtype)
        # One buffer serves every block. Its padding pixels are never written, so they stay zero.
        shape = self.block, *window.output_size, window.cells, x.shape[1]
        buffer: Array = np.zeros(shape, x.dtype)
        for start in range(0, len(x), self.block):
            some = images[start : start + self.block]
            rows = buffer[: len(some)]  # the last block may be short
            for offset, (windows, positions) in enumerate(window.overlaps):
                rows[:, *windows, offset] = some[:, *positions]
            product = self.matmul(rows.reshape(-1, len(filters)), filters)  # (images*oH*oW, F)
            if bias is not None:
                product += bias
            y[start : start + self.block] = product.reshape(len(some), *y.shape[1:])
        return y.transpose(0, 3, 1, 2)

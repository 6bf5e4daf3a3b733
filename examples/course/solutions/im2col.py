"""Solution 3: copy every window into a column."""

import numpy as np

import minidl
from minidl.backend import Array
from minidl.core.window import Window


class MyBackend(minidl.Backend):
    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        """`(N, C, H, W)` to `(N, C, kH * kW, oH, oW)`, in the dtype of `x`.

        `cols[n, c, i * kW + j, r, s]` is what kernel offset `(i, j)` sees in window `(r, s)`.
        Outside the image, that is `pad_value`.

        kH, kW = window.kernel_size        sH, sW = window.stride
        oH, oW = window.output_size        dH, dW = window.dilation
        (top, bottom), (left, right) = window.padding
        """
        (kH, kW), (oH, oW) = window.kernel_size, window.output_size
        (sH, sW), (dH, dW) = window.stride, window.dilation
        padded = np.pad(x, [(0, 0), (0, 0), *window.padding], constant_values=pad_value)
        cols: Array = np.empty((*x.shape[:2], kH * kW, oH, oW), x.dtype)
        for i, j in np.ndindex(kH, kW):
            # Start at this offset of the first window, and step from one window to the next.
            seen = padded[:, :, i * dH :: sH, j * dW :: sW]
            cols[:, :, i * kW + j] = seen[:, :, :oH, :oW]
        return cols

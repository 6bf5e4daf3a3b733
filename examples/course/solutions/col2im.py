"""Solution 5: add every column back where it came from."""

import numpy as np

import minidl
from minidl.backend import Array
from minidl.core.window import Window


class MyBackend(minidl.Backend):
    def col2im(self, cols: Array, window: Window) -> Array:
        """`(N, C, kH * kW, oH, oW)` to `(N, C, H, W)`, in the dtype of `cols`.

        `cols[n, c, i * kW + j, r, s]` belongs to the pixel that kernel offset `(i, j)` sees in
        window `(r, s)`. What belongs to padding is dropped.

        kH, kW = window.kernel_size        sH, sW = window.stride
        oH, oW = window.output_size        dH, dW = window.dilation
        H, W = window.input_size           (top, bottom), (left, right) = window.padding
        """
        (kH, kW), (oH, oW) = window.kernel_size, window.output_size
        (sH, sW), (dH, dW) = window.stride, window.dilation
        (H, W), ((top, bottom), (left, right)) = window.input_size, window.padding
        padded: Array = np.zeros((*cols.shape[:2], top + H + bottom, left + W + right), cols.dtype)
        for i, j in np.ndindex(kH, kW):
            seen = padded[:, :, i * dH :: sH, j * dW :: sW]  # a view: adding to it adds to `padded`
            seen[:, :, :oH, :oW] += cols[:, :, i * kW + j]
        return padded[:, :, top : top + H, left : left + W]

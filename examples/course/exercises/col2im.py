"""Exercise 5: add every column back where it came from.

Check it with: python examples/course/check.py col2im
"""

import numpy as np  # noqa: F401 (you will need it)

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
        raise NotImplementedError

"""Exercise 3: copy every window into a column.

Check it with: python examples/course/check.py im2col
"""

import numpy as np  # noqa: F401 (you will need it)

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
        raise NotImplementedError

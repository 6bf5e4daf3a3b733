"""Solution 6: max pooling, forward and backward."""

import numpy as np

import minidl
from minidl.backend import Array
from minidl.core.window import Window


class MyBackend(minidl.Backend):
    """You may call `self.im2col(x, window, pad_value)` and `self.col2im(cols, window)`.

    Their columns are `(N, C, window.cells, oH, oW)`.
    """

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        """Each window's maximum, and its argmax: the first kernel offset that holds it.

        `x` is `(N, C, H, W)` and holds finite floats. Both results are `(N, C, oH, oW)`.
        """
        cols = self.im2col(x, window, -np.inf)
        return cols.max(axis=2), cols.argmax(axis=2)

    def max_pool_grad(self, grad: Array, winners: Array, window: Window) -> Array:
        """The gradient `(N, C, H, W)` for `x`, from `grad` and `winners`, both `(N, C, oH, oW)`."""
        cols: Array = np.zeros((*grad.shape[:2], window.cells, *window.output_size), grad.dtype)
        for offset in range(window.cells):
            cols[:, :, offset] = np.where(winners == offset, grad, 0)
        return self.col2im(cols, window)

"""The `numba` backend: compiled float32 kernels in place of those that NumPy does badly.

Everything else, dense matrix products included, is the `numpy` backend's.
"""

import importlib
from typing import Any

import numpy as np

from minidl.backend.base import Array
from minidl.backend.cpu.layout import dense
from minidl.backend.numpy import NumpyBackend
from minidl.extras import require
from minidl.window import Window

OLDEST_NUMBA = (0, 62)  # `lanes.py` writes LLVM code in the dialect that began there


class NumbaBackend(NumpyBackend):
    """Each module of kernels here has the functions of its namesake in `numpy/`."""

    name = "numba"

    def __init__(self) -> None:
        version = require("numba", "fast", "The numba backend").version_info.short
        if version < OLDEST_NUMBA:
            raise RuntimeError(
                f"The numba backend needs Numba {OLDEST_NUMBA[0]}.{OLDEST_NUMBA[1]} or later, not "
                f'{version[0]}.{version[1]}. In the minidl folder, run: pip install ".[fast]"'
            )
        super().__init__()
        self._compiled = {
            family: importlib.import_module(f"{__name__}.{family}") for family in self._tuned
        }

    def _kernels(self, family: str, x: Array) -> Any:
        return (self._compiled if x.dtype.char == "f" else self._tuned)[family]

    def im2col(self, x: Array, window: Window, pad_value: float = 0) -> Array:
        if x.dtype != np.float32 or not x.size:
            return super().im2col(x, window, pad_value)
        return self._compiled["pooling"].im2col(dense(x), window, pad_value)

    def col2im(self, cols: Array, window: Window) -> Array:
        if cols.dtype != np.float32 or not cols.size:
            return super().col2im(cols, window)
        return self._compiled["pooling"].col2im(dense(cols), window)

    def sgd_step(
        self, param: Array, grad: Array, velocity: Array, lr: float, momentum: float, share: float
    ) -> None:
        step = super().sgd_step
        is_float32 = all(array.dtype == np.float32 for array in (param, grad, velocity))
        if is_float32 and param.flags.c_contiguous and velocity.flags.c_contiguous:
            step = self._compiled["elementwise"].sgd_step
            param, grad, velocity = (array.reshape(-1) for array in (param, grad, velocity))
        step(param, grad, velocity, lr, momentum, share)

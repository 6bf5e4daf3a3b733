"""Compiles the `.cu` files on first use, and starts their kernels.

CuPy checks no argument. An array arrives as a pointer, a Python integer as a `long long`, a NumPy
scalar as its C type, and a NumPy array of one element as a struct.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from minidl.backend.base import Array
from minidl.shapes import Shape, ceil_div
from minidl.window import Window

THREADS = 256  # in a block
MAX_BLOCKS = 2**31 - 1  # CUDA's limit. With more work than that, each thread takes several items.

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int64": "long long",
    "uint64": "unsigned long long",
}
FLOATS = ("float32", "float64")

# Each file, with the dtypes that its `T` can stand for.
FILES = {
    "windows": tuple(C_TYPES),
    "scatter": tuple(C_TYPES),
    "channels": FLOATS,
    "softmax": FLOATS,
    "elementwise": FLOATS,
}


def source(file: str, dtype: str) -> str:
    """The whole CUDA program of `file`, with `T` standing for `dtype`."""
    if dtype not in FILES[file]:
        raise TypeError(f"the kernels of {file}.cu take {' or '.join(FILES[file])}, got {dtype}")
    texts = [Path(__file__).with_name(f"{name}.cu").read_text("utf-8") for name in ("common", file)]
    return "\n".join([f"typedef {C_TYPES[dtype]} T;", *texts])


class Launcher:
    """`launch("windows.im2col", dtype, count, *arguments)` runs that kernel on `count` items."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._kernels: dict[tuple[str, Any], Any] = {}

    def __call__(self, name: str, dtype: Any, count: int, *arguments: Any) -> None:
        if not count:
            return
        if (name, dtype) not in self._kernels:  # CuPy compiles a source once, and keeps it on disk
            file, function = name.split(".")
            self._kernels[name, dtype] = self._cupy.RawKernel(source(file, dtype.name), function)
        blocks = min(ceil_div(count, THREADS), MAX_BLOCKS)
        self._kernels[name, dtype]((blocks,), (THREADS,), (count, *arguments))


def widened(x: Array) -> Array:
    """`x` in a dtype of `C_TYPES` that holds all its values; no copy if it already has one."""
    if x.dtype.kind == "f":
        return x.astype(np.float32) if x.dtype.itemsize < 4 else x
    return x.astype(np.int64) if x.dtype.itemsize < 8 else x


def dense(x: Array) -> Array:
    """`x` in row-major order without gaps; no copy if it already is."""
    return x if x.flags.c_contiguous else x.copy()


# The structs of common.cu. They always have three spatial axes: missing ones are added in front.


def strides_of(x: Array, has_elements: bool = False) -> Array:
    """The `Strides` of `(N, C, *size)`, or with `has_elements` of `(N, C, K, *size)`."""
    return _strides(x.strides, x.itemsize, has_elements)


@functools.lru_cache(maxsize=1024)
def _strides(in_bytes: Shape, itemsize: int, has_elements: bool) -> Array:
    image, channel, *rest = (stride // itemsize for stride in in_bytes)
    element, *spatial = rest if has_elements else [0, *rest]
    return _struct([image, channel, element, *[0] * (3 - len(spatial)), *spatial])


@functools.lru_cache(maxsize=512)
def geometry_of(window: Window) -> Array:
    """The `Window` struct."""
    single_element = (1, 1, 1, 1, 0, 1)
    axes = [single_element] * (3 - window.rank) + list(window.axes)
    return _struct([field for axis in axes for field in axis])


def _struct(fields: list[int]) -> Array:
    return np.array(fields, np.int64).view(f"V{8 * len(fields)}")

"""Compiles the `.cu` files on first use, and starts their kernels.

CuPy checks no argument. An array arrives as a pointer, a NumPy scalar as its C type, and a NumPy
array of one element as a struct. Here a Python integer becomes an `Index`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.core import Array, Shape, Window, ceil_div, owner_of

THREADS = 256  # in a block
MAX_BLOCKS = 2**31 - 1  # CUDA's limit. With more work than that, each thread takes several items.
MOST_PARAMETERS = 64  # in one launch of optimizers.cu
NARROW = 2**30  # below this, an index has 32 bits, and a sum of two still fits

FLOATS = {"float32": "float", "float64": "double"}
C_TYPES = FLOATS | {"int64": "long long", "uint64": "unsigned long long"}

# Each file, with the dtypes that its `T` can stand for.
FILES = dict.fromkeys(["windows", "scatter"], C_TYPES)
FILES |= dict.fromkeys(["channels", "softmax", "elementwise", "optimizers"], FLOATS)


def source(file: str, dtype: str, is_narrow: bool = False) -> str:
    """The whole CUDA program of `file`, with `T` standing for `dtype`."""
    if dtype not in FILES[file]:
        raise TypeError(f"the kernels of {file}.cu take {' or '.join(FILES[file])}, got {dtype}")
    texts = [Path(__file__).with_name(f"{name}.cu").read_text("utf-8") for name in ("common", file)]
    index = "int" if is_narrow else "long long"
    return "\n".join([f"typedef {C_TYPES[dtype]} T;", f"typedef {index} Index;", *texts])


class Struct(NamedTuple):
    """A struct of indices, in both widths. `narrow` is None if they need 64 bits."""

    narrow: Array
    wide: Array


class Launcher:
    """`launch("windows.im2col", dtype, count, *arguments)` runs that kernel on `count` items."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._kernels: dict[tuple[str, Any, bool], Any] = {}

    def __call__(self, name: str, dtype: Any, count: int, *arguments: Any) -> None:
        if count:
            blocks = min(ceil_div(count, THREADS), MAX_BLOCKS)
            self.on_grid(name, dtype, blocks, THREADS, count, *arguments)

    def on_grid(self, name: str, dtype: Any, blocks: int, threads: int, *arguments: Any) -> None:
        """Run a kernel on that many blocks of that many threads."""
        is_narrow = blocks * threads < NARROW and all(map(self._is_narrow, arguments))
        if (key := (name, dtype, is_narrow)) not in self._kernels:
            file, function = name.split(".")  # CuPy compiles a source once, and keeps it on disk
            self._kernels[key] = self._cupy.RawKernel(source(file, dtype.name, is_narrow), function)
        index, width = (np.int32, 0) if is_narrow else (np.int64, 1)
        values = [
            index(x) if isinstance(x, int) else x[width] if isinstance(x, Struct) else x
            for x in arguments
        ]
        self._kernels[key]((blocks,), (threads,), tuple(values))

    def _is_narrow(self, argument: Any) -> bool:
        if isinstance(argument, self._cupy.ndarray):  # a view may reach across all of its owner
            return bool(max(owner_of(argument).nbytes // argument.itemsize, argument.size) < NARROW)
        if isinstance(argument, Struct):
            return argument.narrow is not None
        return not isinstance(argument, int) or abs(argument) < NARROW


def widened(x: Array) -> Array:
    """`x` in a dtype of `C_TYPES` that holds all its values; no copy if it already has one."""
    if x.dtype.kind == "f":
        return x.astype(np.float32) if x.dtype.itemsize < 4 else x
    return x.astype(np.int64) if x.dtype.itemsize < 8 else x


def dense(x: Array) -> Array:
    """`x` in row-major order without gaps; no copy if it already is."""
    return x if x.flags.c_contiguous else x.copy()


# The structs of common.cu. They always have three spatial axes: missing ones are added in front.


def strides_of(x: Array, has_elements: bool = False) -> Struct:
    """The `Strides` of `(N, C, *size)`, or with `has_elements` of `(N, C, K, *size)`."""
    return _strides(x.strides, x.itemsize, has_elements)


@functools.lru_cache(maxsize=1024)
def _strides(in_bytes: Shape, itemsize: int, has_elements: bool) -> Struct:
    image, channel, *rest = (stride // itemsize for stride in in_bytes)
    element, *spatial = rest if has_elements else [0, *rest]
    return _struct([image, channel, element, *[0] * (3 - len(spatial)), *spatial], NARROW)


@functools.lru_cache(maxsize=512)
def geometry_of(window: Window) -> Struct:
    """The `Window` struct."""
    single_element = (1, 1, 1, 1, 0, 1)
    axes = [single_element] * (3 - window.rank) + list(window.axes)
    fields = [field for axis in axes for field in axis]
    return _struct(fields, math.isqrt(NARROW) // 2)  # they multiply


def _struct(fields: list[int], narrow_limit: int) -> Struct:
    wide = np.array(fields, np.int64)
    narrow = wide.astype(np.int32).view(f"V{4 * len(fields)}")
    return Struct(narrow if abs(wide).max() < narrow_limit else None, wide.view(f"V{wide.nbytes}"))


def parameters_of(states: Sequence[Sequence[Array]]) -> Array:
    """The `Parameters` struct of dense `[param, grad, *buffers]`."""
    table = np.zeros((5, MOST_PARAMETERS), np.uint64)
    addresses = np.array([[x.data.ptr for x in state] for state in states], np.uint64)
    table[: len(states[0]), : len(states)] = addresses.T
    table[4, : len(states)] = list(itertools.accumulate(state[0].size for state in states))
    return table.reshape(-1).view(f"V{table.nbytes}")

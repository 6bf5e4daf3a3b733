"""A strict stand-in for the `cupy` module. It runs on the CPU, and is no evidence from a GPU.

It has only the functions listed here, which test_real_cupy.py looks up in the real CuPy.
"""

import contextlib
import sys
import types

import numpy as np
import pytest

from minidl.backend.cupy import CupyBackend
from minidl.core import backends
from tests.backend.cupy import strict_array
from tests.backend.cupy.host_kernels import HostKernel
from tests.backend.cupy.strict_array import ndarray, operand, strict, traffic, ufunc, wrapped

UFUNCS = """
    add subtract multiply divide power matmul maximum minimum absolute sign floor ceil rint exp log
    log1p sqrt sin cos tanh isfinite isnan equal not_equal less less_equal greater greater_equal
    bitwise_and bitwise_or bitwise_xor invert
"""

# The keyword arguments that CuPy has, for each of the other functions.
KEYWORDS = {
    **dict.fromkeys(["zeros", "ones", "full", "arange", "zeros_like", "ones_like"], "dtype"),
    **dict.fromkeys(["where", "broadcast_to", "split", "transpose", "shape", "ndim", "size"], ""),
    "clip": "out",
    "argsort": "axis kind",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def asarray(array):
    if isinstance(array, ndarray):
        return array
    traffic["to_device"] += 1
    return ndarray(np.array(array))


def _joining(function):
    def join(arrays, axis=0):
        strict_array.calls[function.__name__] += 1
        return wrapped(function([operand(array) for array in arrays], axis))

    return join


class RawKernel:
    """Passes arguments as CuPy does, to the kernel as g++ built it."""

    only_the_last_block = False

    def __init__(self, code, name):
        self.kernel = HostKernel(code, name)

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31 and 0 < threads <= 1024
        traffic["launch"] += 1
        first = blocks - 1 if self.only_the_last_block else 0
        self.kernel.run(blocks, threads, [self._argument(value) for value in args], first)

    @staticmethod
    def _argument(value):
        if isinstance(value, ndarray):
            return value.memory, True
        if np.size(value) != 1:
            raise TypeError("only a NumPy array of size one can be passed by value")
        return np.asarray(value), False


def make_module():
    """A new double, with one pretend GPU of 1 GiB. A test may change its `cuda` at will."""
    cupy, simple = types.ModuleType("cupy"), types.SimpleNamespace
    state = simple(allocator=lambda nbytes: np.empty(nbytes, np.uint8), device=0)

    def empty(shape, dtype):
        memory = state.allocator(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        if not isinstance(memory, np.memmap):
            memory.fill(0xFF)  # NaN in a float, so a cell that no thread writes shows
        return ndarray(memory.view(dtype).reshape(shape))

    functions = {name: ufunc(getattr(np, name)) for name in UFUNCS.split()}
    functions |= {name: strict(getattr(np, name), words) for name, words in KEYWORDS.items()}
    functions |= {name: _joining(getattr(np, name)) for name in ("concatenate", "stack")}
    strict_array.FUNCTIONS.update(functions)
    vars(cupy).update(functions, ndarray=ndarray, asarray=asarray, empty=empty, RawKernel=RawKernel)
    cupy.get_default_memory_pool = lambda: simple(free_bytes=lambda: 0)
    cupy.cuda = simple(
        get_allocator=lambda: state.allocator,
        set_allocator=lambda allocator: setattr(state, "allocator", allocator),
        Device=lambda index: simple(use=lambda: setattr(state, "device", index)),
        nvrtc=simple(getVersion=lambda: (12, 9)),
        runtime=simple(
            CUDARuntimeError=CUDARuntimeError,
            getDeviceCount=lambda: 1,
            getDevice=lambda: state.device,
            getDeviceProperties=lambda _: {"name": b"test double", "totalGlobalMem": 2**30},
            driverGetVersion=lambda: 12090,
            runtimeGetVersion=lambda: 12090,
            memGetInfo=lambda: (2**30, 2**30),
            deviceSynchronize=lambda: traffic.update(["wait"]),
        ),
    )
    return cupy


def backend_on(cupy):
    """The real CupyBackend, with `cupy` in the place of CuPy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        return CupyBackend()


@contextlib.contextmanager
def installed():
    """Inside the block, the name "cupy" and the device "cuda" lead to the double."""
    backend, load = backend_on(make_module()), backends.load_backend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "load_backend", lambda x: backend if x == "cupy" else load(x))
        yield backend

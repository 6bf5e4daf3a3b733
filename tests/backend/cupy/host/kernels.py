"""CUDA's compiler and driver: g++ builds each kernel on first use, and `grid.cpp` runs it."""

import ctypes
import functools
import hashlib
import importlib.metadata
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from cupy_backends.cuda.api import driver

from tests.backend.cupy.host import device
from tests.backend.cupy.host.runtime import nothing, replace

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("CUPY_CACHE_DIR", Path.home() / ".cupy/kernel_cache"), "host")
SITE = Path(importlib.metadata.distribution("cupy-cuda13x").locate_file(""))
INCLUDES = [SITE / "nvidia/cu13/include"]
INCLUDES += [
    SITE / "cupy/_core/include" / x for x in (".", "cupy/_cccl/libcudacxx", "cupy/_cccl/thrust")
]
# Each kernel is a library of its own, and must not share a `static` with another of its name.
FLAGS = ["-std=c++17", "-O1", "-w", "-fpermissive", "-fno-strict-aliasing", "-fwrapv"]
FLAGS += ["-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", *[f"-I{x}" for x in INCLUDES]]

# CUDA's limits on a launch.
LARGEST_GRID, LARGEST_BLOCK, MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
MOST_SHARED_BYTES, MOST_PARAMETER_BYTES = 48 * 1024, 4096

KERNEL_NAME = re.compile(r"(?:__global__ void|^KERNEL)\s+(\w+)\(", re.MULTILINE)
SHARED_BY_LAUNCH = re.compile(r"extern __shared__ (.*?)\[\];")  # an array that the launch sizes

CUDA_HEADER = (HERE / "cuda_on_host.h").read_text()
# Reading these again for each kernel would take most of the time.
CUPY_HEADERS = """
#define __CUDACC_VER_MAJOR__ 13
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>
"""

# CUDA names a program or a kernel by a number that is not zero. Ours is its place in one of these.
_programs, _kernels = [None], [None]


def build(source, suffix, *options):
    """The path of what g++ makes of `source`. Several processes may share the cache."""
    path = CACHE / (hashlib.sha256(repr((source, FLAGS, options)).encode()).hexdigest() + suffix)
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            Path(folder, "source").write_text(source)
            command = ["g++", *FLAGS, *options, "source", "-o", "built"]
            done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"g++ refused a kernel:\n{done.stderr[:3000]}")
            Path(folder, "built").replace(path)
    return path


@functools.cache
def precompiled(header):
    return build(header, ".h.gch", "-xc++-header").with_suffix("")


def load(source, *options):
    return ctypes.PyDLL(build(source, ".so", *options, "-shared", "-xc++"), ctypes.RTLD_GLOBAL)


grid = load((HERE / "grid.cpp").read_text())


class Program:
    """A CUDA source, built with an entry point for each of its kernels."""

    def __init__(self, source, options, templates):
        header = CUDA_HEADER + (CUPY_HEADERS if "<cupy/" in source else "")
        self.has_barriers = bool(re.search(r"__sync|__shfl", source))
        self.names = list(templates or KERNEL_NAME.findall(source))
        source = SHARED_BY_LAUNCH.sub(rf"static \1[{MOST_SHARED_BYTES}];", source)
        source += "".join(f"\nEXPORT({i}, {name})" for i, name in enumerate(self.names))
        defines = [option for option in options if option.startswith("-D")]
        self.library = load(source, *defines, "-include", str(precompiled(header)))


class Kernel:
    """One kernel of a Program."""

    def __init__(self, program, name):
        self.name, self.has_barriers = name, program.has_barriers
        number = program.names.index(name)
        self.entry = program.library[f"run_{number}"]
        describe = program.library[f"parameters_{number}"]
        describe.restype = ctypes.c_char_p
        self.parameters = describe().decode().split()  # as in ["i4", "*f4", "V48"]
        self.parameter_bytes = sum(8 if x[0] == "*" else int(x[1:]) for x in self.parameters)


def compile_program(source, options=(), *, name_expressions=None, **_):
    from cupy.cuda.function import Module

    module, templates = Module(), name_expressions or ()
    module.load(b"%d" % _added(_programs, Program(source, options, templates)))
    module._set_mapping({name: name for name in templates})
    return module


def find_kernel(program, name):
    return _added(_kernels, Kernel(_programs[program], name))


def _added(items, item):
    items.append(item)
    return len(items) - 1


def launch(number, blocks, threads, shared_bytes, arguments):
    kernel = _kernels[number]
    sizes = zip((*blocks, *threads), (*LARGEST_GRID, *LARGEST_BLOCK), strict=True)
    if not all(0 < size <= most for size, most in sizes) or math.prod(threads) > MOST_THREADS:
        raise RuntimeError(f"a GPU refuses {kernel.name} on {blocks} blocks of {threads} threads")
    if shared_bytes > MOST_SHARED_BYTES or kernel.parameter_bytes > MOST_PARAMETER_BYTES:
        raise RuntimeError(f"a GPU refuses {kernel.name}: too much shared memory, or parameters")
    device.launches[kernel.name] += 1
    shape = (ctypes.c_uint * 6)(*blocks, *threads)
    manner = kernel.has_barriers, device.is_descending, device.only_the_last_block
    grid.run_grid(kernel.entry, ctypes.c_void_p(arguments), shape, *manner)


def replace_driver():
    replace(driver, "ctxGetCurrent", lambda: 1)
    replace(driver, "moduleLoadData", int)
    replace(driver, "moduleUnload", nothing)
    replace(driver, "moduleGetFunction", find_kernel)
    # A ctypes callback cannot raise an error, so this one goes through a function in C.
    ctypes.c_void_p.in_dll(grid, "python_launch").value = id(launch)
    replace(driver, "launchKernel", launch, grid.launch_kernel)


def replace_compiler(cupy):
    def described(argument):
        dtype = (argument if hasattr(argument, "dtype") else np.asarray(argument)).dtype
        return f"{'*' * isinstance(argument, cupy.ndarray)}{dtype.kind}{dtype.itemsize}"

    class CheckedKernel(cupy.RawKernel):
        """A GPU reads arguments of the wrong type as garbage. This refuses them."""

        def __call__(self, grid, block, args, **options):
            wanted, given = _kernels[self.kernel.ptr].parameters, list(map(described, args))
            if given != wanted:
                raise TypeError(f"{self.name} takes {wanted}, got {given}")
            super().__call__(grid, block, args, **options)

    cupy.cuda.compiler._compile_module_with_cache = compile_program
    cupy.RawKernel = CheckedKernel

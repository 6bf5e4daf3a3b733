"""Builds the backend's CUDA source with g++, and runs it on the CPU one thread at a time.

That checks the arithmetic and the launch arguments. It cannot show races.
"""

import ctypes
import functools
import re
import tempfile
from pathlib import Path
from subprocess import run

import numpy as np

DTYPES = {"float": "f4", "double": "f8", "long long": "i8", "unsigned long long": "u8"}
DTYPES["int"] = "i4"


def structs(source):
    """The structs that kernels take, as opaque dtypes of their sizes."""
    width = 4 if "typedef int Index;" in source else 8
    return {"Strides": f"V{6 * width}", "Window": f"V{18 * width}", "Parameters": "V2560"}


def signatures(source):
    """Each kernel's name, with the `(dtype, is_pointer)` of each of its parameters."""
    chosen = {
        name: DTYPES[c_type] for c_type, name in re.findall(r"typedef ([\w ]+) (\w+);", source)
    }
    dtypes = {**DTYPES, **structs(source), **chosen}
    kernels = {}
    for name, parameters in re.findall(r"^KERNEL (\w+)\((.*?)\)", source, re.M | re.S):
        parts = re.findall(r"\s*(?:const )?([\w ]+?)(\*?) \w+(?:,|$)", parameters)
        kernels[name] = [(np.dtype(dtypes[c_type]), bool(star)) for c_type, star in parts]
    return kernels


@functools.cache
def _library(source):
    lines = [Path(__file__).with_name("host_cuda.h").read_text(), source]
    for name, parameters in signatures(source).items():
        numbers = ", ".join(map(str, range(len(parameters))))
        lines.append(
            f'extern "C" void launch_{name}(unsigned first, unsigned blocks, unsigned threads, '
            f"void** args) {{ run_grid({name}, Numbers<{numbers}>(), first, blocks, threads, "
            "args); }"
        )
    for name, dtype in structs(source).items():
        if f"struct {name} " in source:
            lines.append(f"static_assert(sizeof({name}) == {np.dtype(dtype).itemsize});")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "kernels.so")
        command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
        run(command, input="\n".join(lines), text=True, check=True)
        return ctypes.CDLL(str(path))


class HostKernel:
    """One kernel. Unlike CUDA, it refuses arguments that do not fit its parameters."""

    def __init__(self, source, name):
        self.name, self.parameters = name, signatures(source)[name]
        self.function = getattr(_library(source), f"launch_{name}")

    def run(self, blocks, threads, arguments, first_block=0):
        """`arguments` holds a `(NumPy array, is_pointer)` for each parameter."""
        given = [(array.dtype, is_pointer) for array, is_pointer in arguments]
        if given != self.parameters:
            raise TypeError(f"{self.name} takes {self.parameters}, got {given}")
        values = [
            np.array(array.ctypes.data, np.uintp) if is_pointer else array
            for array, is_pointer in arguments
        ]
        addresses = (ctypes.c_void_p * len(values))(*[value.ctypes.data for value in values])
        self.function(*map(ctypes.c_uint, (first_block, blocks, threads)), addresses)

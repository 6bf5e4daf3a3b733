"""The parts of cuBLAS and Thrust that CuPy calls for minidl, computed by NumPy."""

import ctypes
import functools
import math
import sys
import types

import cupy_backends.cuda.libs
import numpy as np
from cupy_backends.cuda.api import runtime

from tests.backend.cupy.host import device

DTYPES = {
    runtime.CUDA_R_16F: "float16",
    runtime.CUDA_R_32F: "float32",
    runtime.CUDA_R_64F: "float64",
}
# CuPy only hands these back to us.
CONSTANTS = """
    COMPUTE_32F COMPUTE_32F_PEDANTIC COMPUTE_32F_FAST_TF32 COMPUTE_64F COMPUTE_64F_PEDANTIC
    GEMM_DEFAULT GEMM_DEFAULT_TENSOR_OP
"""


def array_at(address, shape, dtype):
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address))


def matrix_at(address, rows, columns, step, dtype, is_transposed=False):
    """A matrix as BLAS has it: column by column, `step` elements apart."""
    if is_transposed:
        return matrix_at(address, columns, rows, step, dtype).T
    if step < max(1, rows):
        raise RuntimeError(f"CUBLAS_STATUS_INVALID_VALUE: columns of {rows} lie {step} apart")
    memory = array_at(address, [step * (columns - 1) + rows], dtype)
    strides = memory.itemsize, step * memory.itemsize
    return np.ndarray((rows, columns), dtype, memory, strides=strides)


def multiply(sizes, dtype, addresses, steps):
    """`c = a @ b` for each `(a, b, c)` in `addresses`, as one launch."""
    device.launches["gemm"] += 1
    a_is_transposed, b_is_transposed, m, n, k = sizes
    for a, b, c in addresses:
        a = matrix_at(a, m, k, steps[0], dtype, a_is_transposed)
        b = matrix_at(b, k, n, steps[1], dtype, b_is_transposed)
        with np.errstate(all="ignore"):
            matrix_at(c, m, n, steps[2], dtype)[...] = a @ b


# These take cuBLAS's arguments: a handle, five sizes, and then the operands. CuPy's products all
# have an `alpha` of 1 and a `beta` of 0.


def gemm(_handle, *arguments):
    _alpha, a, kind, a_step, b, _, b_step, _beta, c, _, c_step, *_ = arguments[5:]
    multiply(arguments[:5], DTYPES[kind], [(a, b, c)], (a_step, b_step, c_step))


def gemm_of_stacks(_handle, *arguments):
    _alpha, a, kind, a_step, a_gap, b, _, b_step, b_gap, _beta, *rest = arguments[5:]
    c, _, c_step, c_gap, count, *_ = rest
    offsets = np.arange(count)[:, None] * [a_gap, b_gap, c_gap] * np.dtype(DTYPES[kind]).itemsize
    addresses = (offsets + np.array([a, b, c])).tolist()
    multiply(arguments[:5], DTYPES[kind], addresses, (a_step, b_step, c_step))


def gemm_of_pointers(dtype, _handle, *arguments):
    _alpha, a, a_step, b, b_step, _beta, c, c_step, count = arguments[5:]
    addresses = zip(*[array_at(x, [count], np.uintp).tolist() for x in (a, b, c)], strict=True)
    multiply(arguments[:5], dtype, addresses, (a_step, b_step, c_step))


def replace_cublas():
    cublas = types.ModuleType("cupy_backends.cuda.libs.cublas")
    vars(cublas).update(
        {f"CUBLAS_{name}": number for number, name in enumerate(CONSTANTS.split())},
        create=lambda: 1,
        destroy=lambda _: None,
        gemmEx=gemm,
        gemmStridedBatchedEx=gemm_of_stacks,
        sgemmBatched=functools.partial(gemm_of_pointers, "float32"),
        dgemmBatched=functools.partial(gemm_of_pointers, "float64"),
    )
    cupy_backends.cuda.libs.cublas = sys.modules[cublas.__name__] = cublas


def sort(dtype, values, _keys, shape, *_):
    device.launches["sort"] += 1
    array_at(values, shape, dtype).sort()


def argsort(dtype, order, values, _keys, shape, *_):
    device.launches["sort"] += 1
    array_at(order, shape, np.int64)[...] = array_at(values, shape, dtype).argsort(kind="stable")


def replace_thrust(cupy):
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = sort, argsort

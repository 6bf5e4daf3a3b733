"""CUDA's runtime: one device, whose memory comes from `malloc`, and which never has to wait."""

import ctypes
import re

from cupy_backends.cuda.api import runtime

from tests.backend.cupy.host import device

MEMORY_BYTES, ALIGNMENT, CUDA_VERSION = 8 << 30, 512, 13000
# By CUDA's numbers: threads in a block and in a warp, multiprocessors, and the architecture.
ATTRIBUTES = {1: 1024, 10: 32, 16: 132, 75: 9}
C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}

libc, python = ctypes.CDLL(None), ctypes.PyDLL(None)
libc.aligned_alloc.argtypes, libc.aligned_alloc.restype = [ctypes.c_size_t] * 2, ctypes.c_size_t
libc.free.argtypes, libc.free.restype = [ctypes.c_size_t], None
python.PyCapsule_GetName.restype = ctypes.c_char_p


def replace(module, name, function, c_function=None):
    """Make Python's and Cython's calls of `module.name` go to `function`.

    Cython calls through a pointer in a capsule, whose name is the function's C signature.
    """
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    if c_function is None:
        signature = python.PyCapsule_GetName(capsule).decode()
        result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
        ours = [C_TYPES[x] for x in parameters.split(", ") if "__pyx" not in x and x != "void"]
        c_function = ctypes.PYFUNCTYPE(C_TYPES[result], *ours)(function)
        python.Py_IncRef(ctypes.py_object(c_function))  # CuPy still frees memory as Python exits
    python.PyCapsule_SetPointer(capsule, c_function)
    setattr(module, name, function)


def nothing(*_):
    pass


def allocate(nbytes, *_):
    return libc.aligned_alloc(ALIGNMENT, nbytes + ALIGNMENT - nbytes % ALIGNMENT)


def copy(target, source, nbytes, direction, *_):
    if direction == runtime.memcpyHostToDevice:
        device.transfers["to_device"] += 1
    elif direction == runtime.memcpyDeviceToHost:
        device.transfers["to_host"] += 1
    else:
        device.launches["memcpy"] += 1
    ctypes.memmove(target, source, nbytes)


def fill(target, byte, nbytes, *_):
    device.launches["memset"] += 1
    ctypes.memset(target, byte, nbytes)


FUNCTIONS = {
    "driverGetVersion runtimeGetVersion": lambda: CUDA_VERSION,
    "getDeviceCount": lambda: 1,
    "getDevice": lambda: 0,
    "getDeviceProperties": lambda _: {
        "name": b"host memory",
        "totalGlobalMem": MEMORY_BYTES,
        "warpSize": 32,
    },
    "deviceGetAttribute": lambda attribute, _: ATTRIBUTES.get(attribute, 0),
    "setDevice _ensure_context": nothing,
    "memGetInfo": lambda: (MEMORY_BYTES, MEMORY_BYTES),
    "malloc hostAlloc": allocate,
    "free freeHost": libc.free,
    "pointerGetMemoryType": lambda _: runtime.memoryTypeUnregistered,
    "memcpy memcpyAsync": copy,
    "memset memsetAsync": fill,
    "deviceSynchronize": lambda: device.transfers.update(["wait"]),
    "eventCreate eventCreateWithFlags": lambda *_: 1,
    "eventQuery streamIsCapturing": lambda _: 0,
    "eventRecord eventSynchronize eventDestroy streamSynchronize": nothing,
}


def replace_runtime():
    for names, function in FUNCTIONS.items():
        for name in names.split():
            replace(runtime, name, function)


def spoil_new_memory(cupy):
    """Fill each new array with NaN, so that an element that no thread writes shows."""
    from_pool = cupy.cuda.get_allocator()

    def spoiled(nbytes):
        memory = from_pool(nbytes)
        ctypes.memset(memory.ptr, 0xFF, nbytes)
        return memory

    cupy.cuda.set_allocator(spoiled)

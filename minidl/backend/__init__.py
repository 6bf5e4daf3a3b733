"""Arrays in, arrays out. The only package that knows that CuPy, Numba or threads exist.

`base.py` holds every kernel in its textbook form. The other backends only make some faster.
"""

from minidl.backend.base import Array, Backend
from minidl.backend.cpu.threads import get_num_threads, set_num_threads
from minidl.backend.selection import (
    available_backends,
    backend_for,
    backend_of,
    device_of,
    get_backend,
    set_backend,
    use_backend,
)
from minidl.extras import submodules_on_demand

__all__ = [
    "Array",
    "Backend",
    "available_backends",
    "backend_for",
    "backend_of",
    "device_of",
    "get_backend",
    "get_num_threads",
    "set_backend",
    "set_num_threads",
    "use_backend",
]
__getattr__ = submodules_on_demand(__name__)

"""The tuned backends. The only package that knows that CuPy, Numba or threads exist.

`core/kernels.py` holds every kernel in its textbook form. These backends only make some faster.
"""

from minidl._support.extras import submodules_on_demand
from minidl.backend.base import Backend
from minidl.backend.cpu.threads import get_num_threads, set_num_threads
from minidl.core import Array, backend_for, get_backend, use_backend
from minidl.core.backends import available_backends, backend_of, device_of, set_backend

__all__ = ["Array", "Backend", "backend_for", "backend_of", "device_of"]
__all__ += ["available_backends", "get_backend", "set_backend", "use_backend"]
__all__ += ["get_num_threads", "set_num_threads"]
__getattr__ = submodules_on_demand(__name__)

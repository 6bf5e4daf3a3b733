"""With this folder on PYTHONPATH, `import cupy` gives real CuPy over host memory."""

import importlib
import importlib.metadata
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def start():
    from tests.backend.cupy import host
    from tests.backend.cupy.host import kernels, libraries, runtime

    if (version := importlib.metadata.version("cupy-cuda13x")) != host.CUPY_VERSION:
        raise RuntimeError(f"the host's GPU is made for CuPy {host.CUPY_VERSION}, not {version}")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is machine code for a GPU

    # CuPy's modules look up each other's C functions on import, so those are replaced first.
    runtime.replace_runtime()
    kernels.replace_driver()
    libraries.replace_cublas()
    cupy = importlib.import_module("cupy")
    runtime.spoil_new_memory(cupy)
    kernels.replace_compiler(cupy)
    libraries.replace_thrust(cupy)
    host.device.is_installed = True


# Make way for the real package, which the import that ran this file then returns.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != HERE]
del sys.modules["cupy"]
start()

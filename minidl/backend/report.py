"""What this machine offers: versions, BLAS, threads, and the backends that can run."""

import importlib.metadata
import platform
from contextlib import suppress

import numpy as np
import threadpoolctl

from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.cupy import CupyBackend
from minidl.core import backends

_PACKAGES = ("numba", "cupy", "cupy-cuda12x", "cupy-cuda13x")


def environment() -> dict[str, str]:
    """The versions of what minidl stands on, the BLAS library and the number of threads."""
    system = f"{platform.system()} {platform.machine()}"
    facts = {"python": f"{platform.python_version()} on {system}", "numpy": np.__version__}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return {**facts, "blas": _blas(), "threads": str(get_num_threads())}


def backend_states() -> dict[str, str]:
    """For each backend's name, "usable", or "not usable" with the reason."""
    states = {}
    for name in backends.BACKENDS:
        try:
            backend = backends.load_backend(name)
        except RuntimeError as error:
            states[name] = f"not usable: {error}"
        else:
            device = backend.describe_device() if isinstance(backend, CupyBackend) else "CPU"
            states[name] = f"usable: {device}"
    return states


def _blas() -> str:
    for library in threadpoolctl.threadpool_info():
        if library["user_api"] == "blas":
            details = library["internal_api"], library["version"], library.get("architecture")
            return " ".join(filter(None, details))
    # threadpoolctl does not see every library. Apple's Accelerate is one that it misses.
    return str(np.show_config("dicts")["Build Dependencies"]["blas"]["name"])

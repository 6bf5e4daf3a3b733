"""Which backend runs: the process's default, a thread's own choice, or the one an array needs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core.kernels import Array, Kernels

if TYPE_CHECKING:
    from minidl.backend.base import Backend

# The one way from the framework to the tuned code, which it names and never imports. The first is
# the default. A constructor raises RuntimeError if its backend cannot run here.
BACKENDS = {
    "numpy": ("minidl.backend.numpy", "NumpyBackend"),
    "numba": ("minidl.backend.numba", "NumbaBackend"),
    "cupy": ("minidl.backend.cupy", "CupyBackend"),
    "plain": ("minidl.backend.base", "Backend"),
    "reference": ("minidl.backend.reference", "ReferenceBackend"),
}
if importlib.util.find_spec("minidl.backend") is None:  # a copy that holds only the framework
    BACKENDS = {"plain": ("minidl.core.kernels", "Kernels")}
USUAL = next(iter(BACKENDS))


class _Choice(threading.local):
    backend: Backend | None = None


thread_choice = _Choice()
_default: Backend | None = None
_is_set = False  # whether `set_backend` has been called


@functools.cache
def load_backend(name: str) -> Backend:
    """The one instance of the backend called `name`. A RuntimeError says why it cannot run."""
    if name == "auto":
        return load_backend("numba" if "numba" in BACKENDS and _can_run("numba") else USUAL)
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from auto, {', '.join(BACKENDS)}")
    module, class_name = BACKENDS[name]
    return getattr(importlib.import_module(module), class_name)()  # type: ignore[no-any-return]


def _can_run(name: str) -> bool:
    try:
        load_backend(name)
    except RuntimeError:
        return False
    return True


def _resolve(backend: str | Backend) -> Backend:
    if isinstance(backend, str):
        return load_backend(backend)
    if not isinstance(backend, Kernels):
        raise TypeError(f"expected a backend's name or an instance of Backend, got {backend!r}")
    return backend


def available_backends() -> list[str]:
    """The names of the backends that work on this machine."""
    return [name for name in BACKENDS if _can_run(name)]


def set_backend(backend: str | Backend) -> None:
    """Choose the default backend of every thread, by name or as an instance of `Backend`.

    The names are "plain" for the textbook kernels, "numpy", "numba", "cupy", "reference", and
    "auto" for the fastest on the CPU.
    """
    global _default, _is_set
    _default, _is_set = _resolve(backend), True


@contextlib.contextmanager
def use_backend(backend: str | Backend) -> Iterator[Backend]:
    """Choose the backend for a `with` block, in this thread only."""
    chosen, previous = _resolve(backend), thread_choice.backend
    thread_choice.backend = chosen
    try:
        yield chosen
    finally:
        thread_choice.backend = previous


def get_backend() -> Backend:
    """The active backend. Until one is chosen, MINIDL_BACKEND names it, or else it is "numpy"."""
    global _default
    if thread_choice.backend is not None:
        return thread_choice.backend
    if _default is None:
        _default = load_backend(os.environ.get("MINIDL_BACKEND") or USUAL)
    return _default


def is_chosen() -> bool:
    """Whether `set_backend`, `use_backend` or MINIDL_BACKEND has chosen the active backend."""
    return _is_set or thread_choice.backend is not None or bool(os.environ.get("MINIDL_BACKEND"))


def prefer_speed() -> None:
    """Make "auto" the default, unless a backend was chosen. Long work repays Numba's start."""
    global _default
    if not is_chosen():
        _default = load_backend("auto")


def device_of(array: Array) -> str:
    """Where an array lives: "cpu" or "cuda"."""
    return "cpu" if isinstance(array, np.ndarray) else "cuda"


def is_device_array(value: Any) -> bool:
    """Whether `value` is an array on the GPU."""
    return hasattr(value, "__cuda_array_interface__")


def backend_for(device: str | None) -> Backend:
    """The backend that runs on `device`: the active one if it can, or that device's usual one."""
    active = get_backend()
    if device is None or device == active.device:
        return active
    if device not in ("cpu", "cuda"):
        raise ValueError(f'unknown device {device!r}: choose "cpu" or "cuda"')
    return load_backend(USUAL if device == "cpu" else "cupy")


def backend_of(array: Array) -> Backend:
    """The backend that runs ops on `array`."""
    active = thread_choice.backend or _default
    if active is not None and type(array) is active.xp.ndarray:
        return active
    return backend_for(device_of(array))

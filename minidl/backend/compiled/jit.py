"""How kernels are compiled: on first use, kept on disk, and run without the GIL."""

import sys
from collections.abc import Callable
from typing import Any

import numba
from numba.core import event


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function`. There is no fast-math: NaN propagates and sums keep their order."""
    return numba.njit(nogil=True, cache=True, error_model="numpy")(function)


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when one of our kernels is not in the cache."""

    has_spoken = False

    def on_start(self, started: Any) -> None:
        is_ours = started.data["dispatcher"].py_func.__module__.startswith(__package__)
        if is_ours and not self.has_spoken:
            self.has_spoken = True
            print("minidl: compiling Numba kernels; later runs reuse them", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())

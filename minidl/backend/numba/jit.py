"""How kernels are compiled: on first use, kept on disk, and run without the GIL."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

# A kernel holds the code of the helpers that it calls, but Numba would watch only its own file.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_NOT_KEPT = "Numba's cache cannot be written, so every run compiles again. Set NUMBA_CACHE_DIR"


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function`. There is no fast-math: NaN propagates and sums keep their order."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:  # no folder can be written
        say_once(_NOT_KEPT)
    return compiled


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk, in which a damaged file or a full disk costs only time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _SOURCE_DIGEST

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if found := super().load_overload(signature, context):
                return found
        except Exception:  # unpickling a damaged file may raise anything
            with contextlib.suppress(OSError):
                self.flush()
        say_once("compiling Numba kernels, which later runs take from Numba's cache")
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # it reads the index first, which may be damaged and unwritable
            say_once(_NOT_KEPT)


@functools.cache
def say_once(message: str) -> None:
    """Explain a pause."""
    print(f"minidl: {message}", file=sys.stderr)

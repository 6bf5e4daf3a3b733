"""How kernels are compiled: on first use, as C functions, and kept on disk."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

# A kernel's parameters are integers and bare pointers, as in C, and tuples that group several.
Floats: TypeAlias = Annotated[Any, types.float32]
Doubles: TypeAlias = Annotated[Any, types.float64]
Ints: TypeAlias = Annotated[Any, types.int64]
Words: TypeAlias = Annotated[Any, types.uint32]
End = tuple[Floats, int]  # a bias or None, and whether a ReLU follows

# A kernel holds the code of the helpers that it calls, but Numba would watch only its own file.
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_NOT_KEPT = "Numba's cache cannot be written, so every run compiles again. Set NUMBA_CACHE_DIR"

Kernel: TypeAlias = Callable[..., None]
_compiled: dict[str, Any] = {}


def address_of(kernel: Kernel) -> int:
    """`kernel`'s machine code. There is no fast-math: NaN propagates, and sums keep their order.

    A kernel that a function makes takes that function's arguments as constants, such as a tile's
    size. Each such variant is compiled and cached by itself.
    """
    constants = [cell.cell_contents for cell in kernel.__closure__ or ()]
    variant = hashlib.sha256(repr(constants).encode()).hexdigest()[:16]
    name = kernel.__qualname__ = f"{kernel.__name__}_{variant}"
    if name not in _compiled:
        kinds = [kind for key, kind in kernel.__annotations__.items() if key != "return"]
        parameters = tuple(map(_numba_type, kinds))
        function: Any = CFunc(kernel, (parameters, types.void), {}, {"error_model": "numpy"})
        try:
            function._cache = _Cache(kernel)
        except RuntimeError:  # no folder can be written
            say_once(_NOT_KEPT)
        function.compile()
        _compiled.setdefault(name, function)
    return int(_compiled[name].address)


def _numba_type(kind: Any) -> Any:
    """LLVM passes a tuple as its members, on every processor if they are not all of one type."""
    if hasattr(kind, "__metadata__"):
        return types.CPointer(kind.__metadata__[0])
    return types.int64 if kind is int else types.Tuple(list(map(_numba_type, get_args(kind))))


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk, in which a damaged file or a full disk costs only time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _SOURCE_DIGEST

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:  # Numba's own method would first import all that compiling needs
            rtsys.initialize(context)
            if found := self._load_overload(signature, context):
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

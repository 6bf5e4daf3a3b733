"""Whether this thread's ops are recorded for a backward pass."""

import contextlib
import threading
from collections.abc import Iterator


class _State(threading.local):
    is_enabled = True


state = _State()


@contextlib.contextmanager
def _set_enabled(is_enabled: bool) -> Iterator[None]:
    previous, state.is_enabled = state.is_enabled, is_enabled
    try:
        yield
    finally:
        state.is_enabled = previous


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """Record nothing for backward in this thread, inside a `with` block or a decorated function."""
    return _set_enabled(False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """Record again, inside `no_grad`."""
    return _set_enabled(True)

"""Lets Ctrl-C and SIGTERM wait for the end of a step, where the state is whole and can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_UNTOUCHED: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class CleanStop(KeyboardInterrupt):
    """A signal after which the state was saved, and at which all ranks stop together."""


@contextlib.contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second one acts at once, as usual."""
    received, process = threading.Event(), os.getpid()
    wanted = wanted and threading.current_thread() is threading.main_thread()
    ours = [n for n, usual in _UNTOUCHED.items() if wanted and signal.getsignal(n) is usual]

    def on_signal(number: int, _: object) -> None:
        received.set()
        signal.signal(number, _UNTOUCHED[number])
        if os.getpid() != process:  # a forked child, such as a Pool's worker, has nothing to save
            signal.raise_signal(number)

    for number in ours:
        signal.signal(number, on_signal)
    try:
        yield received
    finally:
        for number in ours:
            signal.signal(number, _UNTOUCHED[number])

"""Lets Ctrl-C wait for the end of a training step, where the state is whole and can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class CleanStop(KeyboardInterrupt):
    """A Ctrl-C after which the state was saved, and at which all ranks stop together."""


@contextlib.contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets. A second one interrupts at once, as usual."""
    pressed = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.getsignal(signal.SIGINT)
    if not (wanted and is_main_thread and previous is signal.default_int_handler):
        yield pressed
        return

    def on_interrupt(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)

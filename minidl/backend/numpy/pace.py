"""Whether a program's chunks run faster side by side or one after the other.

A thread that finds the GIL taken goes to sleep. Waking it takes microseconds on one machine, and
longer than its whole kernel on a busy virtual one. So we time both ways. The chunks are the same
either way, and so are the results, bit for bit.
"""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterator

RECENT = 3  # runs that count for each way
RETRY = 24  # every so many runs, the slower way gets another chance


class Pace:
    """The recent times of one program."""

    def __init__(self) -> None:
        self._runs = 0
        self._seconds = {way: deque([0.0], RECENT) for way in (True, False)}

    @contextlib.contextmanager
    def timed(self) -> Iterator[bool]:
        """Yields whether to use the threads for this run."""
        self._runs += 1
        threaded, alone = (
            statistics.median_low(self._seconds[way].copy()) for way in (True, False)
        )
        uses_threads, start = (threaded <= alone) != (self._runs % RETRY == 0), time.perf_counter()
        yield uses_threads
        self._seconds[uses_threads].append(time.perf_counter() - start)

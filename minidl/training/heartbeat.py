"""Ends an MPI job when one of its hosts falls silent. MPI itself would wait for it forever."""

import atexit
import platform
import sys
import threading
import time
from typing import Any

from minidl.extras import require

SECONDS_A_BEAT = 1.0


class Heartbeat:
    """In a ring, a thread of each rank beats for the next rank and listens to the one before.

    So a rank that is merely slow, or that waits for the leader, is never taken for dead.
    """

    def __init__(self, communicator: Any, timeout: float) -> None:
        self._is_leaving, self._is_abandoned = threading.Event(), False
        mpi = require("mpi4py.MPI", "mpi", "Training on several processes")
        if communicator.size > 1 and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            ring = communicator.Dup()
            arguments = ring, ring.allgather(platform.node()), timeout
            thread = threading.Thread(target=self._run, args=arguments, daemon=True)
            thread.start()
            atexit.register(thread.join)  # no message may be under way when MPI shuts down

    def leave(self) -> None:
        """Tell the next rank to expect no more beats."""
        self._is_leaving.set()

    def abandon(self) -> None:
        """Stop at once, since the job is about to be aborted."""
        self._is_abandoned = True

    def _run(self, ring: Any, hosts: list[str], timeout: float) -> None:
        before, after = (ring.rank - 1) % ring.size, (ring.rank + 1) % ring.size
        beats = listens = True
        silence = 0.0  # counted in beats, since the clock runs on while a whole job is suspended
        sent = []
        while (beats or listens) and not self._is_abandoned:
            if beats:
                beats = not self._is_leaving.wait(SECONDS_A_BEAT)
                sent.append(ring.isend(beats, after))
                silence += SECONDS_A_BEAT
            else:
                time.sleep(SECONDS_A_BEAT / 20)
                silence += SECONDS_A_BEAT / 20
            sent = [request for request in sent if not request.Test()]
            while listens and ring.iprobe(before):
                listens, silence = ring.recv(source=before), 0.0
            if listens and silence > timeout:
                print(
                    f"minidl: error: rank {before} on {hosts[before]} has been silent for "
                    f"{timeout:g} s, so the job ends. Resume from its last checkpoint",
                    file=sys.stderr,
                    flush=True,
                )
                ring.Abort(1)  # the main thread is inside MPI, and no exception reaches it

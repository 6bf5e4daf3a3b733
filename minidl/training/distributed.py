"""Data-parallel training on MPI.

Each process, or rank, holds the whole model and takes a shard of every batch. The ranks average
their gradients, so all take the same step, and their weights never need to be sent again. A
heartbeat among them ends the job if one dies.
"""

import atexit
import contextlib
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from threading import Event, Thread
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from minidl import nn
from minidl._support.extras import require
from minidl.backend.cpu.threads import get_num_threads, set_num_threads
from minidl.core import Tensor, get_backend, rng
from minidl.data import DataLoader
from minidl.nn.normalization import BatchNorm
from minidl.training.interrupts import CleanStop

__all__ = ["World", "connect"]

T = TypeVar("T")

SMALLEST_SHARD = 2  # BatchNorm needs two samples
LEADER_HEAD_START = 1.0  # seconds
SECONDS_A_BEAT = 1.0


class World:
    """The `size` processes that train together, of which this one is number `rank`.

    `World()` is one process alone, and `connect()` gives all that `mpiexec` started. Rank 0 is the
    leader. Every rank must call the same methods in the same order.
    """

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.rank
        self.size: int = 1 if communicator is None else communicator.size

    def __repr__(self) -> str:
        return "World()" if self.size == 1 else f"<rank {self.rank} of {self.size}>"

    # Talking

    def print(self, *values: object, **options: Any) -> None:
        """Print on the leader only."""
        if self.rank == 0:
            print(*values, **{"flush": True, **options})

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks."""
        return [value] if self.size == 1 else list(self._communicator.allgather(value))

    def on_leader(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(*args)` on the leader only. All ranks wait for it, and get its result."""
        if self.size == 1:
            return function(*args)
        return cast(T, self._communicator.bcast(function(*args) if self.rank == 0 else None))

    # Training

    def broadcast(self, model: nn.Module) -> None:
        """Give every rank the leader's parameters and buffers."""
        if self.size > 1:
            arrays = self.on_leader(lambda: {k: x.numpy() for k, x in model.state_dict().items()})
            model.load_state_dict(arrays)

    def shards(self, loader: DataLoader) -> Iterator[tuple[Tensor, Any, float]]:
        """One epoch as `(x, y, weight)`: this rank's shard of each batch, and its fraction of it.

        A rank that a small batch leaves idle repeats the leader's shard, with a weight of 0.
        """
        seed = self.epoch_seed(loader)
        return self.fetch(loader, loader.plan(seed), seed)

    def epoch_seed(self, loader: DataLoader) -> int:
        """A seed for `loader.plan` that is the same on all ranks."""
        return self.on_leader(rng.draw_seed) if loader.is_random or self.size > 1 else 0

    def fetch(
        self, loader: DataLoader, plan: list[NDArray[Any]], seed: int, start: int = 0
    ) -> Iterator[tuple[Tensor, Any, float]]:
        """Like `shards`, for the batches `plan[start:]` of the epoch that has this `seed`."""
        for (x, y), _, weight in self._batches(loader, plan, seed, start):
            yield x, y, weight

    def _batches(
        self, loader: DataLoader, plan: list[NDArray[Any]], seed: int, start: int
    ) -> Iterator[tuple[Any, int, float]]:
        """The same as `(batch, samples, weight)`, for batches of any form."""
        mine = [self._shard(rows) for rows in plan[start:]]
        batches = loader.fetch([rows for rows, _ in mine])
        for number, (rows, weight) in enumerate(mine, start):
            if self.rank > 0:
                # Dropout and augmentation differ by rank, yet all follow from the leader's
                # random state. So that is the only one that a checkpoint needs.
                rng.manual_seed(seed + 2**64 * (number * self.size + self.rank))
            yield next(batches), len(rows), weight

    def _shard(self, rows: NDArray[Any]) -> tuple[NDArray[Any], float]:
        busy_ranks = min(max(len(rows) // SMALLEST_SHARD, 1), self.size)
        shards = np.array_split(rows, busy_ranks)
        if self.rank >= busy_ranks:
            return shards[0], 0.0
        return shards[self.rank], len(shards[self.rank]) / len(rows)

    def average_gradients(self, model: nn.Module, share: float) -> None:
        """Turn the gradients of each shard's mean loss into those of the whole batch's.

        BatchNorm's running statistics are averaged in the same all-reduce.
        """
        if self.size == 1:
            return
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        backend, xp = parameters[0].backend, parameters[0].backend.xp
        # Frozen statistics stay out, because averaging equal numbers can change their last bit.
        learning = [x for x in model.modules() if x.training and not x._is_frozen]
        statistics = running_statistics(learning)
        # A branch of the model may have run on some ranks only, or on none.
        used = backend.asarray(np.array([p.grad is not None for p in parameters], np.float32))
        grads = [xp.zeros_like(p.data) if p.grad is None else p.grad.data for p in parameters]
        used, *averages = self._weighted_sum([used, *grads, *(x.data for x in statistics)], share)

        for parameter, is_used, grad in zip(parameters, used.tolist(), averages, strict=False):
            parameter.grad = Tensor.wrap(grad) if is_used else None
        for statistic, average in zip(statistics, averages[len(parameters) :], strict=True):
            statistic.data[...] = average
            statistic.note_write()

    def _weighted_sum(self, arrays: list[Any], weight: float) -> list[Any]:
        """Each array's sum over the ranks. All travel as one buffer, through host memory."""
        backend = Tensor.wrap(arrays[0]).backend
        mine = backend.to_host(backend.xp.concatenate([x.ravel() for x in arrays]) * weight)
        total = np.empty_like(mine)
        self._communicator.Allreduce(mine, total)
        edges = np.cumsum([x.size for x in arrays[:-1]]).tolist()
        pieces = zip(backend.xp.split(backend.asarray(total), edges), arrays, strict=True)
        return [piece.reshape(x.shape).astype(x.dtype, copy=False) for piece, x in pieces]

    def divide_host(self) -> None:
        """Give each rank on a host its part of the cores, and on a GPU backend its own GPU."""
        if self.size == 1:
            return
        cores = _usable_cores()
        everyone = self.gather((platform.node(), cores))
        host = everyone[self.rank][0]
        ranks_on_host = [rank for rank, (name, _) in enumerate(everyone) if name == host]
        # The launcher may have bound ranks to cores of their own, which they need not share.
        sharers = sum(bool(cores & everyone[rank][1]) for rank in ranks_on_host)
        set_num_threads(min(get_num_threads(), max(len(cores) // sharers, 1)))
        backend: Any = get_backend()
        if backend.device != "cpu":
            backend.select_device(ranks_on_host.index(self.rank) % backend.device_count())


ALONE = World()


@contextlib.contextmanager
def connect(timeout: float = 60) -> Iterator[World]:
    """Join the processes that `mpiexec` started. Choose the backend before, and the model after.

    If an error leaves the `with` block on one rank, all ranks end when that one exits. They also
    end if one gives no sign of life for `timeout` seconds, as when its host has lost power.
    """
    mpi = require("mpi4py.MPI", "mpi", "Training on several processes")
    world, is_leaving, is_aborting = World(mpi.COMM_WORLD), Event(), Event()
    if world.size > 1 and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
        ring = mpi.COMM_WORLD.Dup()
        arguments = ring, ring.allgather(platform.node()), timeout, is_leaving, is_aborting
        thread = Thread(target=_heartbeat, args=arguments, daemon=True)
        thread.start()
        atexit.register(thread.join)  # no message may be under way when MPI shuts down
    try:
        world.divide_host()
        yield world
    except CleanStop:
        if world.rank > 0:
            raise SystemExit(130) from None  # only the leader prints a message
        raise
    except BaseException as error:
        if world.size > 1:
            is_aborting.set()
            # The others would wait for this rank forever. So MPI aborts the job when Python exits,
            # after the message. If all ranks fail alike, the leader's is the only one shown.
            require("mpi4py.run", "mpi", "Ending a failed job").set_abort_status(error)
            time.sleep(LEADER_HEAD_START if world.rank > 0 else 0)
        raise
    finally:
        is_leaving.set()


def running_statistics(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The running means and variances of those modules that are BatchNorm layers."""
    layers = [module for module in modules if isinstance(module, BatchNorm)]
    statistics = [x for layer in layers for x in (layer.running_mean, layer.running_var)]
    return [x for x in statistics if x is not None]


def _usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _heartbeat(
    ring: Any, hosts: list[str], timeout: float, is_leaving: Event, is_aborting: Event
) -> None:
    """In a ring, a thread of each rank beats for the next rank and listens to the one before.

    So a rank that is merely slow, or that waits for the leader, is never taken for dead. One that
    `is_leaving` tells the next to expect no more beats, and one that `is_aborting` stops at once.
    """
    before, after = (ring.rank - 1) % ring.size, (ring.rank + 1) % ring.size
    beats = listens = True
    silence = 0.0  # counted in beats, since the clock runs on while a whole job is suspended
    sent = []
    while (beats or listens) and not is_aborting.is_set():
        if beats:
            beats = not is_leaving.wait(SECONDS_A_BEAT)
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

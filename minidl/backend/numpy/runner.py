"""Runs a program in NumPy. Each thread takes a chunk of the batch through a whole phase."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.base import Backend
from minidl.backend.cpu.schedule import phases
from minidl.backend.cpu.threads import run_parts
from minidl.backend.numpy import blas
from minidl.backend.numpy.steps import Steps
from minidl.backend.program import Call, Program, Variable
from minidl.core.kernels import Array

# What a chunk adds to each call, in processor cycles. A thread that finds the GIL taken goes to
# sleep, and a virtual machine may take this long to wake it. With one chunk, BLAS has the threads.
OVERHEAD = 400_000

Arrays = dict[Variable, Array]


class Runner:
    """Arrays come from the pool, and go back to it after their last use."""

    nbytes = 0

    def __init__(self, program: Program, backend: Backend) -> None:
        self._program, self._phases = program, phases(program.calls)
        batch = next(x.shape[0] for x in program.inputs if x.per_image)
        edges = [batch * chunk // program.chunks for chunk in range(program.chunks + 1)]
        self._chunks = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._steps = Steps(backend, batch)
        self._last_use = {x: call for phase in self._phases for call in phase for x in call.inputs}
        self._last_use |= dict.fromkeys(program.outputs)  # type: ignore[arg-type]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        shared: Arrays = {}
        chunks: list[Arrays] = [{} for _ in self._chunks]
        for x, array in zip(self._program.inputs, inputs, strict=True):
            if not x.per_image:
                shared[x] = array
                continue
            parts = array if x in self._program.private else [array[part] for part in self._chunks]
            for own, part in zip(chunks, parts, strict=True):
                own[x] = part

        for phase in self._phases:
            self._run([call for call in phase if not call.per_image], shared, shared)
            if calls := [call for call in phase if call.per_image]:
                self._run_chunks(calls, chunks, shared)
        return [self._output(y, chunks, shared) for y in self._program.outputs]

    def _run_chunks(self, calls: list[Call], chunks: list[Arrays], shared: Arrays) -> None:
        def work(chunk: int) -> None:
            with blas.limited(1):
                self._run(calls, chunks[chunk], shared)

        if len(chunks) == 1:
            self._run(calls, chunks[0], shared)
            shared |= {y: chunks[0].pop(y) for c in calls for y in c.outputs if not y.per_image}
            return
        run_parts(work, len(chunks))
        for call in [call for call in calls if not call.outputs[0].per_image]:
            parts = [[own.pop(y) for own in chunks] for y in call.outputs]
            totals = self._moments(*parts) if call.kernel == "channel_moments" else map(_sum, parts)
            shared.update(zip(call.outputs, totals, strict=True))

    def _run(self, calls: list[Call], own: Arrays, shared: Arrays) -> None:
        for call in calls:
            arrays = [own[x] if x.per_image else shared[x] for x in call.inputs]
            results = getattr(self._steps, call.kernel)(*arrays, **call.settings)
            results = results if isinstance(results, tuple) else [results]
            own.update(zip(call.outputs, results, strict=True))
            for x in call.inputs:
                if x.per_image and self._last_use[x] is call:
                    own.pop(x, None)

    def _moments(self, means: list[Array], variances: list[Array]) -> tuple[Array, Array]:
        """The batch's variance is the chunks' mean variance, plus the variance of their means."""
        weights = np.array([part.stop - part.start for part in self._chunks]) / self._steps.batch
        mean = weights @ means
        variance = weights @ (variances + (means - mean) ** 2)
        return mean.astype(means[0].dtype), variance.astype(means[0].dtype)

    def _output(self, y: Variable, chunks: list[Arrays], shared: Arrays) -> Any:
        if not y.per_image:
            return np.ascontiguousarray(shared[y]).reshape(y.shape)
        parts = [own[y] for own in chunks]
        if y in self._program.private:
            return parts
        return np.concatenate(parts) if len(parts) > 1 else parts[0]  # which keeps their order


def _sum(parts: list[Array]) -> Array:
    return functools.reduce(operator.iadd, parts)

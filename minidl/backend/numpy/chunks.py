"""Runs a program on several threads. Each takes a chunk of the batch through a whole phase."""

import functools
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from minidl.backend.base import Backend
from minidl.backend.cpu.schedule import phases
from minidl.backend.cpu.threads import run_parts
from minidl.backend.numpy import blas
from minidl.backend.program import Call, Program, Runner, Variable, program_of
from minidl.core import Array

# What a chunk adds to each call, in processor cycles. A thread that finds the GIL taken goes to
# sleep, and a virtual machine may take this long to wake it. With one chunk, BLAS has the threads.
OVERHEAD = 400_000


class Chunked:
    """Between the phases, a batch is a list of its chunks."""

    nbytes = 0

    def __init__(self, program: Program, backend: Backend) -> None:
        edges = [program.batch * chunk // program.chunks for chunk in range(program.chunks + 1)]
        self.program, self._edges = program, np.array(edges)
        steps: list[Call] = []
        moments = [call.outputs for call in program.calls if call.kernel == "channel_moments"]
        needed = set(program.outputs).union(*moments)
        for phase in reversed(phases(list(map(_for_any_batch, program.calls)))):
            if on_images := [call for call in phase if call.per_image]:
                part = program_of(on_images, needed)
                run = functools.partial(self._run_phase, part, Runner(part, backend))
                steps.append(Call(run, part.inputs, part.outputs))
            steps += [call for call in reversed(phase) if not call.per_image]
            needed.update(x for call in phase for x in call.inputs)
        self._run = Runner(replace(program, calls=steps[::-1]), backend)

    def __call__(self, *inputs: Any) -> list[Any]:
        program = self.program
        divided = map(self._divided, program.inputs, inputs)
        results = zip(program.outputs, self._run(*divided), strict=True)
        return [np.concatenate(array) if self._is_whole(y) else array for y, array in results]

    def _divided(self, x: Variable, array: Array) -> Any:
        edges = self._edges[1:-1] * x.shape[0] // self.program.batch if self._is_whole(x) else None
        return array if edges is None else np.split(array, edges)

    def _is_whole(self, x: Variable) -> bool:
        return x.per_image and x not in self.program.private

    def _run_phase(self, phase: Program, run: Runner, *inputs: Any) -> list[Any]:
        def work(chunk: int) -> list[Array]:
            pairs = zip(phase.inputs, inputs, strict=True)
            with blas.limited(1):
                return run(*[array[chunk] if x.per_image else array for x, array in pairs])

        by_chunk = run_parts(work, self.program.chunks)
        results: Any = dict(zip(phase.outputs, zip(*by_chunk, strict=True), strict=True))
        for call in phase.calls:
            totals = [y for y in call.outputs if y in results and not y.per_image]
            if call.kernel == "channel_moments":
                results.update(zip(totals, self._moments(*map(results.get, totals)), strict=True))
            else:
                results.update({y: functools.reduce(operator.iadd, results[y]) for y in totals})
        return list(results.values())

    def _moments(self, means: Any, variances: Any) -> tuple[Array, Array]:
        """The batch's variance is the chunks' mean variance, plus the variance of their means."""
        shares = np.diff(self._edges) / self.program.batch
        mean = shares @ means
        variance = shares @ (variances + (means - mean) ** 2)
        return mean.astype(means[0].dtype), variance.astype(means[0].dtype)


def _for_any_batch(call: Call) -> Call:
    rest = call.outputs[0].shape[1:]
    if call.kernel == "scatter_add":
        key = call.settings[0]
        return replace(call, kernel=lambda x, *_: Backend().scatter_add(x, key, (len(x), *rest)))
    is_sized = call.kernel in ("reshape", "broadcast_to")
    return replace(call, settings=[(-1, *rest)]) if is_sized else call

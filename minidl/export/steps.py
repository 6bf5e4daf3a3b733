"""Lines traces up. Where they differ, a number follows the batch size, or cannot be exported."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.dtypes import is_device_array
from minidl.export.tracing import ExportError, Trace
from minidl.graph import Value
from minidl.graph.tracer import equal
from minidl.tensor import Tensor

_DETOUR = (
    "changes with the input's values or at random, and the file would freeze it. Compute it with "
    "Tensor operations, not through .data, .numpy(), .item(), an index array or an `if`"
)


class PerBatch(NamedTuple):
    """The number `slope * batch + offset`."""

    slope: int
    offset: int


@dataclasses.dataclass(eq=False)
class Step:
    """One value of the pass, in the version of each trace."""

    versions: Sequence[Value]
    batches: Sequence[int]
    inputs: Sequence[Step]
    label: str

    @property
    def value(self) -> Value:
        """The version from the example."""
        return self.versions[0]

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.value.shape)

    def varies(self, read: Callable[[Any], Any]) -> bool:
        """Whether `read(value)` changes with the batch size. Nothing else may change it."""
        by_batch: dict[int, Any] = {}
        for batch, version in zip(self.batches, self.versions, strict=True):
            if not _same(by_batch.setdefault(batch, read(version)), read(version)):
                self.refuse(f"it {_DETOUR}" if self.value.op is None else f"an argument {_DETOUR}")
        return not all(_same(read(self.value), other) for other in by_batch.values())

    def fixed(self, read: Callable[[Any], Any]) -> Any:
        """`read(value)`, which must be the same in every trace."""
        if self.varies(read):
            self.refuse("it changes with the batch size or the input in a way that ONNX would miss")
        return read(self.value)

    def number(self, read: Callable[[Any], Any]) -> int | PerBatch:
        """The whole number `read(value)`, as a formula if it follows the batch size."""
        if not self.varies(read):
            return int(read(self.value))
        if formula := self.formula(read):
            return formula
        self.refuse("it follows the batch size, but not as a * batch + b with whole a and b")

    def formula(self, read: Callable[[Any], Any]) -> PerBatch | None:
        """The formula that gives `read(value)` in every trace, if there is one."""
        points = sorted(set(zip(self.batches, map(float, map(read, self.versions)), strict=True)))
        if not all(number.is_integer() for _, number in points):
            return None
        (small, first), (large, last) = points[0], points[-1]
        slope = int(last - first) // (large - small)
        offset = int(first) - slope * small
        fits = all(slope * batch + offset == number for batch, number in points)
        return PerBatch(slope, offset) if fits else None

    def shape(self) -> list[int | PerBatch]:
        """The length of each axis."""
        return [self.number(length_of(axis)) for axis in range(self.rank)]

    def free_axes(self) -> list[int]:
        """The axes whose length changes with the batch size."""
        return [axis for axis in range(self.rank) if self.varies(length_of(axis))]

    def refuse(self, reason: str) -> NoReturn:
        """Give up, naming this step."""
        raise ExportError(f"to_onnx: cannot export {self.label}: {reason}")


def length_of(axis: int) -> Callable[[Value], int]:
    """Reads the length of `axis` from a value."""
    return lambda value: value.shape[axis]


def align(traces: Sequence[Trace]) -> tuple[list[Step], dict[str, Step]]:
    """The steps in order, and those that are outputs. All traces must have run the same ops."""
    by_batch: dict[int, Trace] = {}
    for trace in traces:
        _check_same_ops(by_batch.setdefault(trace.batch, trace), trace, f"the pass {_DETOUR}")
    for trace in by_batch.values():
        _check_same_ops(
            traces[0],
            trace,
            f"batches of {traces[0].batch} and {trace.batch} run different ops, or give results "
            "of different rank. Avoid loops over the batch, an `if` on the input or its length, "
            "and squeeze() without an axis",
        )
    batches = [trace.batch for trace in traces]
    steps: dict[Value, Step] = {}
    for versions in zip(*(trace.values for trace in traces), strict=True):
        value = versions[0]
        inputs = [steps[x] for x in value.inputs]
        steps[value] = Step(versions, batches, inputs, traces[0].labels[value])
    return list(steps.values()), {name: steps[y] for name, y in traces[0].outputs.items()}


def _check_same_ops(one: Trace, other: Trace, reason: str) -> None:
    for trace in (one, other):
        for value in trace.values:
            if value.overwrites:
                raise ExportError(
                    f"to_onnx: cannot export {trace.labels[value]}: it was changed in place. "
                    "Write y = y + z for y += z, and use minidl.where for y[...] = z"
                )
    for a, b in itertools.zip_longest(_outline(one), _outline(other)):
        if a is None or b is None or a[1:] != b[1:]:
            raise ExportError(f"to_onnx: cannot export {(a or b)[0]}: {reason}")


def _outline(trace: Trace) -> list[tuple[Any, ...]]:
    """For each value and output: its label, then what must not differ between traces."""
    place = {value: index for index, value in enumerate(trace.values)}
    values = [
        (trace.labels[x], type(x.op), x.name, x.dtype, len(x.shape), [place[y] for y in x.inputs])
        for x in trace.values
    ]
    return [*values, *((f"the {name}", name, place[y]) for name, y in trace.outputs.items())]


def _same(a: Any, b: Any) -> bool:
    """Equality of ops by their settings, which may hold arrays."""
    if a is b:
        return True
    if dataclasses.is_dataclass(a) and type(a) is type(b):
        return all(_same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    if all(isinstance(x, np.ndarray | np.number | float) or is_device_array(x) for x in (a, b)):
        return equal(*(Tensor(x, device="cpu").data for x in (a, b)))
    return type(a) is type(b) and bool(a == b)

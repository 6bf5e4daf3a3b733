"""Lines traces up. Where they differ, a number follows a free axis, or cannot be exported."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.compiler.tracer import Value, equal
from minidl.core.backends import is_device_array
from minidl.core.ops.pooling import Interpolate, Upsample
from minidl.core.shapes import Shape
from minidl.core.tensor import Tensor
from minidl.export.probing import ExportError, Trace

_DETOUR = (
    "changes with the input's values or at random, and the file would freeze it. Compute it with "
    "Tensor operations, not through .data, .numpy(), .item(), an index array or an `if`"
)


class Formula(NamedTuple):
    """The number `slope * product + offset`. Each factor is the length of an axis of a step."""

    slope: int
    offset: int
    factors: tuple[tuple[Step, int], ...]


@dataclasses.dataclass(eq=False)
class Step:
    """One value of the pass, in the version of each trace."""

    versions: Sequence[Value]
    sizes: Sequence[Shape]  # of each trace's free axes: the batch, then perhaps height and width
    inputs: Sequence[Step]
    label: str
    lengths: dict[Shape, tuple[Step, int]]  # earlier axes, under their lengths in all the traces

    @property
    def value(self) -> Value:
        """The version from the example."""
        return self.versions[0]

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.value.shape)

    @property
    def has_free_size(self) -> bool:
        """Whether the images' height and width are free too."""
        return len(self.sizes[0]) > 1

    def varies(self, read: Callable[[Any], Any]) -> bool:
        """Whether `read(value)` changes with the free axes. Nothing else may change it."""
        by_size: dict[Shape, Any] = {}
        for size, version in zip(self.sizes, self.versions, strict=True):
            if not _same(by_size.setdefault(size, read(version)), read(version)):
                self.refuse(f"it {_DETOUR}" if self.value.op is None else f"an argument {_DETOUR}")
        return not all(_same(read(self.value), other) for other in by_size.values())

    def fixed(self, read: Callable[[Any], Any]) -> Any:
        """`read(value)`, which must be the same in every trace."""
        if self.varies(read):
            free = "batch size, the image size" if self.has_free_size else "batch size"
            self.refuse(f"it changes with the {free} or the input in a way that ONNX would miss")
        return read(self.value)

    def number(self, read: Callable[[Any], Any]) -> int | Formula:
        """The whole number `read(value)`, as a formula if it follows the free axes."""
        if not self.varies(read):
            return int(read(self.value))
        numbers = [float(read(version)) for version in self.versions]
        if all(map(float.is_integer, numbers)) and (formula := self._fit(list(map(int, numbers)))):
            return formula
        if self.has_free_size:
            self.refuse("it follows the input's size, but not as a * (some axes' lengths) + b")
        self.refuse("it follows the batch size, but not as a * batch + b with whole a and b")

    def _fit(self, numbers: list[int]) -> Formula | None:
        """The simplest formula that gives the number in every trace, if there is one."""
        if tuple(numbers) in self.lengths:
            return Formula(1, 0, (self.lengths[tuple(numbers)],))
        for count in range(1, len(self.sizes[0]) + 1):
            for factors in itertools.combinations(self.lengths, count):
                products = map(math.prod, zip(*factors, strict=True))
                points = sorted(zip(products, numbers, strict=True))
                (small, first), (large, last) = points[0], points[-1]
                slope = (last - first) // max(large - small, 1)
                offset = first - slope * small
                if all(slope * product + offset == number for product, number in points):
                    return Formula(slope, offset, tuple(self.lengths[x] for x in factors))
        return None

    def shape(self) -> list[int | Formula]:
        """The length of each axis."""
        return [self.number(length_of(axis)) for axis in range(self.rank)]

    def free_axes(self) -> list[int]:
        """The axes whose length changes with the input's."""
        return [axis for axis in range(self.rank) if self.varies(length_of(axis))]

    def lengths_of(self, axis: int) -> Shape:
        """The length of `axis` in each trace."""
        return tuple(version.shape[axis] for version in self.versions)

    def refuse(self, reason: str) -> NoReturn:
        """Give up, naming this step."""
        raise ExportError(f"to_onnx: cannot export {self.label}: {reason}")


def length_of(axis: int) -> Callable[[Value], int]:
    """Reads the length of `axis` from a value."""
    return lambda value: value.shape[axis]


def align(traces: Sequence[Trace]) -> tuple[list[Step], dict[str, Step]]:
    """The steps in order, and those that are outputs. All traces must have run the same ops."""
    by_size: dict[Shape, Trace] = {}
    for trace in traces:
        _check_same_ops(by_size.setdefault(trace.size, trace), trace, f"the pass {_DETOUR}")
    for trace in by_size.values():
        sizes = (" x ".join(map(str, x.size)) for x in (traces[0], trace))
        _check_same_ops(
            traces[0],
            trace,
            f"batches of {' and '.join(sizes)} run different ops, or give results "
            "of different rank. Avoid loops over the batch, an `if` on the input or its length, "
            "and squeeze() without an axis",
        )
    steps: dict[Value, Step] = {}
    lengths: dict[Shape, tuple[Step, int]] = {}
    for versions in zip(*(trace.values for trace in traces), strict=True):
        value = versions[0]
        inputs, label = [steps[x] for x in value.inputs], traces[0].labels[value]
        steps[value] = step = Step(versions, [x.size for x in traces], inputs, label, dict(lengths))
        if step.has_free_size:  # a layer may round a length, so no formula of the input's gives it
            lengths |= {step.lengths_of(axis): (step, axis) for axis in step.free_axes()}
        elif not lengths:
            lengths[step.lengths_of(0)] = step, 0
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
        (trace.labels[x], _kind(x), x.name, x.dtype, len(x.shape), [place[y] for y in x.inputs])
        for x in trace.values
    ]
    return [*values, *((f"the {name}", name, place[y]) for name, y in trace.outputs.items())]


def _kind(value: Value) -> type:
    """`interpolate` chooses between two ops by the image's size. They have one rule."""
    return Interpolate if type(value.op) is Upsample else type(value.op)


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

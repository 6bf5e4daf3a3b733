"""Lines passes up. Where they differ, a number follows a free axis, or cannot be exported."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.compiler.tracer import Value, equal
from minidl.core import Shape, Tensor, is_device_array
from minidl.core.ops.pooling import Interpolate, Upsample
from minidl.export.probing import ExportError, TracedPass

_DETOUR = (
    "changes with the input's values or at random, and the file would freeze it. Compute it with "
    "Tensor operations, not through .data, .numpy(), .item(), an index array or an `if`"
)
_OTHER_OPS = (
    "run different ops, or give results of different rank. Avoid loops over the batch, an `if` on "
    "the input or its length, and squeeze() without an axis"
)


class FreeNumber(NamedTuple):
    """A number that follows the free axes, as `slope * product + offset`."""

    slope: int
    offset: int
    factors: tuple[tuple[Aligned, int], ...]  # the product is of the lengths of these axes


@dataclasses.dataclass(eq=False)
class Aligned:
    """One value of the model, in the version of each traced pass."""

    versions: Sequence[Value]
    sizes: Sequence[Shape]  # of each pass's free axes: the batch, then perhaps height and width
    inputs: Sequence[Aligned]
    label: str
    lengths: dict[Shape, tuple[Aligned, int]]  # earlier axes, under their lengths in all passes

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
        """`read(value)`, which must be the same in every pass."""
        if self.varies(read):
            free = "batch size, the image size" if self.has_free_size else "batch size"
            self.refuse(f"it changes with the {free} or the input in a way that ONNX would miss")
        return read(self.value)

    def number(self, read: Callable[[Any], Any]) -> int | FreeNumber:
        """The whole number `read(value)`, which may follow the free axes."""
        if not self.varies(read):
            return int(read(self.value))
        numbers = [float(read(version)) for version in self.versions]
        if all(map(float.is_integer, numbers)) and (free := self._fit(list(map(int, numbers)))):
            return free
        if self.has_free_size:
            self.refuse("it follows the input's size, but not as a * (some axes' lengths) + b")
        self.refuse("it follows the batch size, but not as a * batch + b with whole a and b")

    def _fit(self, numbers: list[int]) -> FreeNumber | None:
        """The simplest rule that gives these numbers, one for each pass, if there is one."""
        if tuple(numbers) in self.lengths:
            return FreeNumber(1, 0, (self.lengths[tuple(numbers)],))
        for count in range(1, len(self.sizes[0]) + 1):
            for factors in itertools.combinations(self.lengths, count):
                products = map(math.prod, zip(*factors, strict=True))
                points = sorted(zip(products, numbers, strict=True))
                (small, first), (large, last) = points[0], points[-1]
                slope = (last - first) // max(large - small, 1)
                offset = first - slope * small
                if all(slope * product + offset == number for product, number in points):
                    return FreeNumber(slope, offset, tuple(self.lengths[x] for x in factors))
        return None

    def shape(self) -> list[int | FreeNumber]:
        """The length of each axis."""
        return [self.number(length_of(axis)) for axis in range(self.rank)]

    def free_axes(self) -> list[int]:
        """The axes whose length changes with the input's."""
        return [axis for axis in range(self.rank) if self.varies(length_of(axis))]

    def lengths_of(self, axis: int) -> Shape:
        """The length of `axis` in each pass."""
        return tuple(version.shape[axis] for version in self.versions)

    def refuse(self, reason: str) -> NoReturn:
        """Give up, naming this value."""
        raise ExportError(f"to_onnx: cannot export {self.label}: {reason}")


def length_of(axis: int) -> Callable[[Value], int]:
    """Reads the length of `axis` from a value."""
    return lambda value: value.shape[axis]


def align(passes: Sequence[TracedPass]) -> tuple[list[Aligned], dict[str, Aligned]]:
    """The values in order, and those that are outputs. All passes must have run the same ops."""
    by_size: dict[Shape, TracedPass] = {}
    for traced in passes:
        _check_same_ops(by_size.setdefault(traced.size, traced), traced, f"the pass {_DETOUR}")
    for traced in by_size.values():
        sizes = (" x ".join(map(str, x.size)) for x in (passes[0], traced))
        _check_same_ops(passes[0], traced, f"batches of {' and '.join(sizes)} {_OTHER_OPS}")
    by_value: dict[Value, Aligned] = {}
    lengths: dict[Shape, tuple[Aligned, int]] = {}
    for versions in zip(*(traced.values for traced in passes), strict=True):
        value = versions[0]
        inputs, label = [by_value[x] for x in value.inputs], passes[0].labels[value]
        aligned = Aligned(versions, [x.size for x in passes], inputs, label, dict(lengths))
        by_value[value] = aligned
        if aligned.has_free_size:  # a layer may round a length, so the input's do not give it
            lengths |= {aligned.lengths_of(axis): (aligned, axis) for axis in aligned.free_axes()}
        elif not lengths:
            lengths[aligned.lengths_of(0)] = aligned, 0
    return list(by_value.values()), {name: by_value[y] for name, y in passes[0].outputs.items()}


def _check_same_ops(one: TracedPass, other: TracedPass, reason: str) -> None:
    for traced in (one, other):
        for value in traced.values:
            if value.overwrites:
                raise ExportError(
                    f"to_onnx: cannot export {traced.labels[value]}: it was changed in place. "
                    "Write y = y + z for y += z, and use minidl.where for y[...] = z"
                )
    for a, b in itertools.zip_longest(_outline(one), _outline(other)):
        if a is None or b is None or a[1:] != b[1:]:
            raise ExportError(f"to_onnx: cannot export {(a or b)[0]}: {reason}")


def _outline(traced: TracedPass) -> list[tuple[Any, ...]]:
    """For each value and output: its label, then what must not differ between passes."""
    place = {value: index for index, value in enumerate(traced.values)}
    values = [
        (traced.labels[x], _kind(x), x.name, x.dtype, len(x.shape), [place[y] for y in x.inputs])
        for x in traced.values
    ]
    return [*values, *((f"the {name}", name, place[y]) for name, y in traced.outputs.items())]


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

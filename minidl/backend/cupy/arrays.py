"""The textbook backend on CuPy arrays: moving them, and indexing them as NumPy would."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl._support.containers import WeakIdDict
from minidl.backend.base import TunedBackend
from minidl.backend.cupy.startup import cuda_version, working_cupy
from minidl.core import Array, Shape, is_integer
from minidl.core.checks import clock, owner_of, written_since

LARGE_BYTES, MOST_SCALARS = 1 << 24, 256
_FAR = 2**62  # beyond any axis


class CupyArrays(TunedBackend):
    """Runs every kernel of `Backend` on the GPU, as array code."""

    device = "cuda"

    def __init__(self) -> None:
        self.xp = working_cupy()
        self._tables: WeakIdDict[Array] = WeakIdDict()  # by the host's array
        self._scalars: dict[tuple[str, Any], Array] = {}
        # Bounds on the integers that came from the host, so that checking them need not wait.
        self._ranges: WeakIdDict[tuple[int, int, int]] = WeakIdDict()  # lowest, highest, time

    # The device

    def device_count(self) -> int:
        """The number of GPUs that this process can see."""
        return int(self.xp.cuda.runtime.getDeviceCount())

    def select_device(self, index: int) -> None:
        """Let this thread use GPU number `index`. Call this before making any tensor."""
        last = self.device_count() - 1
        if not is_integer(index) or not 0 <= index <= last:
            raise ValueError(f"select_device: expected a number from 0 to {last}, got {index!r}")
        self.xp.cuda.Device(int(index)).use()
        self._tables.clear()
        self._scalars.clear()

    def describe_device(self) -> str:
        """The current GPU's name and memory, and the versions of CUDA."""
        runtime = self.xp.cuda.runtime
        card = runtime.getDeviceProperties(runtime.getDevice())
        used, driver = map(cuda_version, (runtime.runtimeGetVersion(), runtime.driverGetVersion()))
        memory = card["totalGlobalMem"] / 2**30
        return f"{card['name'].decode()}, {memory:.1f} GiB, CUDA {used} (driver {driver})"

    def has_room_for(self, nbytes: int) -> bool:
        free, _ = self.xp.cuda.runtime.memGetInfo()
        return bool(2 * nbytes <= free + self.xp.get_default_memory_pool().free_bytes())

    def synchronize(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    # Moving arrays

    def asarray(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return self.xp.asarray(array)
        if (copy := self._tables.get(array)) is not None:
            return copy
        if array.nbytes > LARGE_BYTES:
            # `cupy.asarray` would first copy it all into pinned host memory, and keep that.
            copy = self.xp.empty(array.shape, array.dtype)
            copy.set(np.ascontiguousarray(array))
        else:
            copy = self.xp.asarray(array)
        if array.dtype.kind in "iu" and array.size:
            self._ranges[copy] = int(array.min()), int(array.max()), next(clock)
        if array.base is None and not array.flags.writeable:  # a table, which never changes
            self._tables[array] = copy
        return copy

    def scalar(self, value: float, dtype: DTypeLike) -> Array:
        if (key := (repr(value), dtype)) not in self._scalars:  # each would take a launch to fill
            if len(self._scalars) >= MOST_SCALARS:
                self._scalars.clear()
            self._scalars[key] = super().scalar(value, dtype)
        return self._scalars[key]

    def to_host(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else array.get()

    # Indexing

    def gather(self, x: Array, key: tuple[Any, ...]) -> Array:
        result = x[checked_key(key)]  # which wraps indices that are out of range
        for axis, indices in self._index_arrays(key, x.shape):
            size = x.shape[axis]
            if not self.all_within(indices, -size, size - 1):
                index = int(indices.max() if indices.min() >= -size else indices.min())
                raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
        return result

    def assign(self, x: Array, key: tuple[Any, ...], values: Array) -> None:
        written = self.gather(x, key).copy()  # which checks the indices
        written[...] = values  # threads would race if `values` overlapped `x`
        key = checked_key(key)
        if values.size > 1 and any(self._index_arrays(key, x.shape)):
            # They race on a repeated index too, so each of its writes gets the last one's value.
            places = self.xp.arange(x.size).reshape(x.shape)[key].ravel()
            order = places.argsort()  # CuPy's sort is stable
            last = order[self.xp.searchsorted(places[order], places, "right") - 1]
            written = written.ravel()[last].reshape(written.shape)
        x[key] = written

    def _index_arrays(self, key: tuple[Any, ...], shape: Shape) -> Iterator[tuple[int, Array]]:
        """Each array of integers in `key`, with the axis that it indexes."""
        widths = [self._axes_taken_by(part) for part in key]
        axis = 0
        for part, width in zip(key, widths, strict=True):
            if isinstance(part, self.xp.ndarray) and part.dtype.kind in "iu" and part.size:
                yield axis, part
            axis += len(shape) - sum(widths) if part is Ellipsis else width

    def _axes_taken_by(self, part: Any) -> int:
        if part is None or part is Ellipsis or isinstance(part, bool | np.bool_):
            return 0
        return int(part.ndim) if isinstance(part, self.xp.ndarray) and part.dtype == bool else 1

    def all_within(self, x: Array, low: float, high: float) -> bool:
        known = self._ranges.get(owner_of(x))
        known = None if known and written_since(x, known[2]) else known
        if not x.size or (known and low <= known[0] and known[1] <= high):
            return True
        lowest, highest = self.xp.stack([x.min(), x.max()]).tolist()  # this waits, once
        return bool(low <= lowest and highest <= high)


def checked_key(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """CuPy takes 1.9 and "1" for 1, where NumPy refuses them, and overflows on a far slice."""

    def checked(part: Any) -> Any:
        if isinstance(part, slice):
            given = part.start, part.stop, part.step
            ends = [x if x is None else operator.index(x) for x in given]
            return slice(*[x and min(max(x, -_FAR), _FAR) for x in ends])
        kind = part.dtype.kind if hasattr(part, "dtype") else None
        is_number = isinstance(part, int) and abs(part) < _FAR
        if not (part is None or part is ... or is_number or kind in ("b", "i", "u")):
            raise IndexError(
                "only integers, slices, `...`, None and arrays of integers or bools are valid "
                f"indices, got {getattr(part, 'dtype', repr(part))}"
            )
        return part

    return tuple(map(checked, key))

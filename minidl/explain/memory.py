"""How many bytes records keep for the backward pass."""

from collections.abc import Iterable

import numpy as np

from minidl import dtypes
from minidl.backend.base import Array, owner_of
from minidl.graph.notes import Notes
from minidl.tape import Record
from minidl.tensor import Tensor


def saved_arrays(record: Record, result: Tensor) -> list[Array]:
    """The arrays of a new record's saved Tensors, and those that `forward` left on its op."""
    if result.record is not record:  # no gradient flows here, so nothing outlives the op
        return []
    held = unpacked([record.saved, vars(record.op)])
    kept = [x.data if isinstance(x, Tensor) else x for x in held]
    return [x for x in kept if isinstance(x, np.ndarray) or dtypes.is_device_array(x)]


def unpacked(value: object) -> list[object]:
    """`value` itself, or all that it holds in lists, tuples and dicts at any depth."""
    if not isinstance(value, list | tuple | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [inner for item in items for inner in unpacked(item)]


class Memory:
    """Counts bytes. An array that is saved again, even reshaped or transposed, adds none."""

    def __init__(self) -> None:
        self._regions: Notes[set[tuple[int, int]]] = Notes()  # by the array that owns the memory

    def add(self, arrays: Iterable[Array]) -> int:
        """The bytes of `arrays` that have not been counted before."""
        added = 0
        for array in arrays:
            owner = owner_of(array)
            start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
            size = min(array.nbytes, owner.nbytes)  # a broadcast view looks larger than it is
            regions = self._regions.get(owner) or set()
            if (start, size) not in regions:
                self._regions[owner] = regions | {(start, size)}
                added += size
        return added

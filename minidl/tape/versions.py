"""Notices when a value that a record saved is changed in place before the backward pass.

Records and writes take their times from one clock, so a saved value is stale exactly if its memory
was written later than the record was made.
"""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

from minidl.backend.base import Array, owner_of

if TYPE_CHECKING:
    from minidl.tape.engine import Record
    from minidl.tensor import Tensor

clock = itertools.count()
_last_write: dict[int, int] = {}  # by the id of the array that owns the memory


def note_write(array: Array) -> None:
    """Tell pending backward passes that `array`, and every view of its memory, has changed."""
    owner = owner_of(array)
    if id(owner) not in _last_write:
        weakref.finalize(owner, _last_write.pop, id(owner), None)
    _last_write[id(owner)] = next(clock)


def written_since(tensor: Tensor, time: int) -> bool:
    """Whether `tensor` was changed in place after `time`."""
    return _last_write.get(id(owner_of(tensor._data)), -1) > time


def saved_values(record: Record) -> list[Any]:
    """What the record's op is handed after `grad`. A stale value fails if it is read."""
    assert record.op is not None
    saved: list[Any] = [shape for shape, _ in record.input_types if record.op.saves == "shapes"]
    for position, x in enumerate(record.saved):
        if written_since(x, record.time):
            x = _stale(x, record.name)
        elif record.op.saves == "result" and position < len(record.result_types):
            x = x.detach()
            x._record_as(record, position)  # so that a second derivative flows through it
        saved.append(x)
    return saved


def _stale(tensor: Tensor, op_name: str) -> Any:
    def refuse(_: Tensor) -> Array:
        raise RuntimeError(
            f"backward: a value that {op_name} saved was changed in place after the forward "
            "pass. Call backward before the update, or change a copy"
        )

    return object.__new__(type("Stale", (type(tensor),), {"_data": property(refuse)}))

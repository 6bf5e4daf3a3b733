"""Notes on tensors and arrays that do not keep them alive."""

import weakref
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")


class Notes(Generic[Note]):
    """A weak dict. WeakKeyDictionary would compare keys with `==`, which is elementwise here."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Any], Note]] = {}

    def __setitem__(self, subject: object, note: Note) -> None:
        self._by_id[id(subject)] = weakref.ref(subject), note

    def get(self, subject: object) -> Note | None:
        """The note on `subject`, if there is one."""
        reference, note = self._by_id.get(id(subject), (None, None))
        # A new object may have been given the id of one that is gone.
        return note if reference and reference() is subject else None

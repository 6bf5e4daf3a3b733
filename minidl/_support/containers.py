"""Walking nested lists, tuples and dicts, a weak dict, and a cache with a size limit."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, Protocol, TypeVar

Item = TypeVar("Item")


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """All in `value` that is no list, tuple or dict, with the indices and keys that lead to it.

    `{"a": [x, y]}` gives `(("a", 0), x)` and `(("a", 1), y)`.
    """
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """New lists, tuples and dicts like those of `value`, with `function(leaf)` for each leaf."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        make = getattr(value, "_make", tuple)  # a named tuple has `_make`
        return items if isinstance(value, list) else make(items)
    return function(value)


class WeakIdDict(Generic[Item]):
    """A weak dict. WeakKeyDictionary would compare keys with `==`, which is elementwise here."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Any], Item]] = {}

    def __setitem__(self, key: object, item: Item) -> None:
        by_id, number = self._by_id, id(key)
        by_id[number] = weakref.ref(key, lambda _: by_id.pop(number, None)), item

    def get(self, key: object) -> Item | None:
        """The item under `key`, if there is one."""
        return self._by_id.get(id(key), (None, None))[1]

    def clear(self) -> None:
        """Forget every item."""
        self._by_id.clear()


class _HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


Sized = TypeVar("Sized", bound=_HasBytes)


class Cache(Generic[Sized]):
    """Keeps the values that were used last, up to a number of them and of their `nbytes`."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._values: dict[Hashable, Sized] = {}  # oldest first

    def get(self, key: Hashable) -> Sized | None:
        """The value under `key`, if it is still there."""
        value = self._values.pop(key, None)
        if value is not None:
            self._values[key] = value
        return value

    def add(self, key: Hashable, value: Sized) -> Sized:
        """Keep `value`, whatever its size, and drop older ones that no longer fit."""
        nbytes = value.nbytes
        for count, (old_key, old) in enumerate(reversed(self._values.copy().items()), start=2):
            nbytes += old.nbytes
            if count > self._most or nbytes > self._most_bytes:
                self._values.pop(old_key, None)
        self._values[key] = value
        return value

"""The tuned backends' caches: a network asks the same at every step."""

import functools
import marshal
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

from minidl.backend.base import Result


class _HasBytes(Protocol):
    nbytes: int


Sized = TypeVar("Sized", bound=_HasBytes)


def memoize(function: Callable[..., Result], *settings: Any) -> Result:
    """`function(*settings)`, computed once."""
    try:
        hash(settings)
        as_bytes = marshal.dumps(settings, 2)  # tells 1 from 1.0 and True, which equal it
    except (TypeError, ValueError):  # a list such as padding=[1, 2], or a rarer type
        return function(*settings)
    result: Result = _cached(function, settings, as_bytes)
    return result


@functools.lru_cache(maxsize=512)
def _cached(function: Callable[..., Any], settings: tuple[Any, ...], as_bytes: bytes) -> Any:
    return function(*settings)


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

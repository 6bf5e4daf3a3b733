"""The cache behind the tuned backends' `memoize`: a network asks the same at every step."""

import functools
import marshal
from collections.abc import Callable
from typing import Any

from minidl.backend.base import Result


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

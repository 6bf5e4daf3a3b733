"""Takes the Tensors out of nested tuples, lists and dicts, and puts others back in their places."""

from collections.abc import Iterator
from typing import Any

from minidl.core.tensor import Tensor

_PLAIN = (type(None), bool, int, float, str)


def flatten(value: Any, tensors: list[Tensor]) -> Any:
    """The hashable structure of `value`, whose Tensors are added to `tensors`."""
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    if kind in _PLAIN:
        return kind, value
    if kind is dict:
        return kind, tuple(value), *[flatten(item, tensors) for item in value.values()]
    if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, None, *[flatten(item, tensors) for item in value]
    raise TypeError(f"an object of type {kind.__name__}")


def unflatten(structure: Any, tensors: Iterator[Tensor]) -> Any:
    """The value of `structure`, with the next of `tensors` in each Tensor's place."""
    if structure is Tensor:
        return next(tensors)
    kind, detail, *parts = structure
    if kind in _PLAIN:
        return detail
    items = [unflatten(part, tensors) for part in parts]
    if kind is dict:
        return dict(zip(detail, items, strict=True))
    return getattr(kind, "_make", kind)(items)  # a named tuple has `_make`

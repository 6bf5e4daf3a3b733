"""Trial runs, which leave no mark on a model or on the random state."""

import contextlib
from collections.abc import Iterator
from typing import Any

from minidl.core import Tensor, rng


@contextlib.contextmanager
def snapshot(*subjects: Any, tensors: bool = True) -> Iterator[None]:
    """After the block, put back the random state and the attributes of modules and tensors.

    The tensors hold copies meanwhile. Writing old values back instead would look like an in-place
    change to a backward pass that is pending. Without `tensors`, they are left alone.
    """
    found: dict[int, Any] = {}
    _collect(subjects, found, tensors)
    contents = [(box, box.copy()) for box in found.values() if isinstance(box, list | dict)]
    random_state = rng.get_rng_state()
    try:
        for tensor in found.values():
            if isinstance(tensor, Tensor) and tensor.record is None:
                tensor.adopt(tensor.data.copy())
                tensor.grad = None
        yield
    finally:
        rng.set_rng_state(random_state)
        for box, content in contents:
            if _ids(box) != _ids(content):
                box.clear()
                (box.extend if isinstance(box, list) else box.update)(content)


def _ids(box: list[Any] | dict[Any, Any]) -> list[int]:
    return list(map(id, box if isinstance(box, list) else [*box, *box.values()]))


def _collect(value: Any, found: dict[int, Any], tensors: bool) -> None:
    """Gather the modules, tensors and containers in `value`, with their attribute dicts."""
    is_module = hasattr(type(value), "named_parameters")
    has_attributes = is_module or (tensors and isinstance(value, Tensor))
    if id(value) in found or not (has_attributes or isinstance(value, list | tuple | dict)):
        return
    found[id(value)] = value
    if has_attributes:
        _collect(vars(value), found, tensors)
    else:
        for item in value.values() if isinstance(value, dict) else value:
            _collect(item, found, tensors)

"""Trial runs, which leave no mark on a model or on the random state."""

import contextlib
from collections.abc import Iterator
from typing import Any

from minidl import rng
from minidl.tensor import Tensor


@contextlib.contextmanager
def snapshot(*subjects: Any) -> Iterator[None]:
    """After the block, put back the random state and the attributes of modules and tensors.

    The tensors hold copies meanwhile. Writing old values back instead would look like an in-place
    change to a backward pass that is pending.
    """
    found: dict[int, Any] = {}
    _collect(subjects, found)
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
            box.clear()
            (box.extend if isinstance(box, list) else box.update)(content)


def _collect(value: Any, found: dict[int, Any]) -> None:
    """Gather the modules, tensors and containers in `value`, with their attribute dicts."""
    has_attributes = isinstance(value, Tensor) or hasattr(type(value), "named_parameters")
    if id(value) in found or not (has_attributes or isinstance(value, list | tuple | dict)):
        return
    found[id(value)] = value
    if has_attributes:
        _collect(vars(value), found)
    else:
        for item in value.values() if isinstance(value, dict) else value:
            _collect(item, found)

"""Trial runs of a model, which leave no trace on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl import dtypes, rng
from minidl.nn.module import Module
from minidl.tape import enable_grad
from minidl.tensor import Tensor


def check_model(caller: str, model: object) -> None:
    """Refuse anything but a Module."""
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: expected an instance of nn.Module, got {model!r}")


def dtype_and_device(model: Module) -> tuple[dtypes.DType, str | None]:
    """Those of the model's first float tensor; if it has none, float32 on the active device."""
    for _, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.dtype.kind == "f":
            return tensor.dtype, tensor.device
    return dtypes.FLOAT32, None


@contextlib.contextmanager
def trial(model: Module) -> Iterator[None]:
    """Record gradients, and afterwards put back the model's attributes and the random state.

    The model's tensors hold copies meanwhile. Writing old values back instead would look like an
    in-place change to a backward pass that is pending.
    """
    found: dict[int, Any] = {}
    _collect(model, found)
    contents = [(box, box.copy()) for box in found.values() if isinstance(box, list | dict)]
    random_state = rng.get_rng_state()
    try:
        for tensor in found.values():
            if isinstance(tensor, Tensor) and tensor.record is None:
                tensor.adopt(tensor.data.copy())
                tensor.grad = None
        with enable_grad(), np.errstate(all="ignore"):
            yield
    finally:
        rng.set_rng_state(random_state)
        for box, content in contents:
            box.clear()
            (box.extend if isinstance(box, list) else box.update)(content)


def _collect(value: Any, found: dict[int, Any]) -> None:
    """Gather the modules, tensors and containers in `value`, with their attribute dicts."""
    if id(value) in found or not isinstance(value, Module | Tensor | list | tuple | dict):
        return
    found[id(value)] = value
    if isinstance(value, Module | Tensor):
        _collect(vars(value), found)
    else:
        for item in value.values() if isinstance(value, dict) else value:
            _collect(item, found)

"""Puts a model in training or inference mode for a while, and fits batches to it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from minidl import nn
from minidl.backend import backend_for, use_backend
from minidl.tensor import Tensor


@contextlib.contextmanager
def running(model: nn.Module, training: bool) -> Iterator[None]:
    """Put `model` in one mode, and make new batches appear on its device.

    A part that is in inference mode and has only frozen weights is meant to stay as it is.
    """
    modes = [(module, module.training) for module in model.modules()]
    resting = [module for module, mode in modes if training and not mode and _is_frozen(module)]
    device = next((parameter.device for parameter in model.parameters()), None)
    try:
        with use_backend(backend_for(device)):
            model.train(training)
            for module in resting:
                module.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def converter_for(model: nn.Module) -> Callable[[Any], Any]:
    """A function that narrows a batch's float64, which NumPy makes easily, for a float32 model."""
    if {parameter.dtype.name for parameter in model.parameters()} != {"float32"}:
        return lambda batch: batch
    return lambda batch: each_tensor(
        lambda x: x.astype("float32") if x.dtype == "float64" else x, batch
    )


def each_tensor(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`first` with `function` applied to each Tensor in it, and to its match in the `others`."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: each_tensor(function, *[x[key] for x in (first, *others)]) for key in first}
    if isinstance(first, tuple | list):
        items = [each_tensor(function, *column) for column in zip(first, *others, strict=True)]
        return getattr(type(first), "_make", type(first))(items)  # a named tuple has `_make`
    return first

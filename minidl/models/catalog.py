"""Models by name: the built-in ones, and a user's own, such as "nets.py:Net".

A built-in name's layers never change, since saved runs are rebuilt from it.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from minidl import nn
from minidl.core import Shape
from minidl.data import Augment
from minidl.models import networks
from minidl.models.mobilenet import mobilenetv3_small
from minidl.models.pretrained import photograph_shape, with_preprocessing
from minidl.models.resnet import resnet18

OWN_MODEL_FORMS = "FILE.py:NAME or MODULE:NAME"


@dataclass(frozen=True)
class Recipe:
    """A network, and the defaults with which `minidl train` trains it."""

    network: Callable[[Shape, int], Any]
    epochs: int
    batch_size: int
    lr: float
    augment: Augment | None = None


MODELS = {
    "small": Recipe(networks.small, epochs=5, batch_size=64, lr=0.005),
    "lenet": Recipe(networks.lenet, epochs=5, batch_size=64, lr=0.005),
    "deep": Recipe(networks.deep, 12, 128, 0.005, Augment(shift=2, rotate=10, scale=0.1)),
}


def _for_photographs(network: Callable[[int], nn.Module]) -> Recipe:
    def classifier(input_shape: Shape, classes: int) -> nn.Sequential:
        photograph_shape(input_shape)  # refuses other channels
        return with_preprocessing(network(classes))

    return Recipe(classifier, epochs=5, batch_size=32, lr=0.001)


# These suit only some data, so they are not among MODELS.
LARGE_MODELS = {x.__name__: _for_photographs(x) for x in (resnet18, mobilenetv3_small)}
BUILT_IN = MODELS | LARGE_MODELS


def is_custom(name: str) -> bool:
    """Whether `name` stands for code, and not for a built-in model."""
    return ":" in name


def recipe_for(model: str | Callable[..., Any]) -> Recipe:
    """That of a built-in model. A user's own, by name or as code, gets the defaults of "small"."""
    if not isinstance(model, str) or is_custom(model):
        return replace(MODELS["small"], network=functools.partial(_build_custom, model))
    if model not in BUILT_IN:
        raise ValueError(f"unknown model {model!r}: choose from {', '.join(BUILT_IN)}")
    return BUILT_IN[model]


def build(name: str, input_shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Sequential:
    """A new model that maps `(N, *input_shape)` images, from 0 to 1, to scores `(N, classes)`.

    In each of MODELS the first layer is a `Standardize`. Fit that to your data with
    `model[0].adapt(dataset)`.
    """
    if len(input_shape) != 3:
        raise ValueError(f"the built-in models take images (C, H, W), got {tuple(input_shape)}")
    return cast(nn.Sequential, recipe_for(name).network(tuple(input_shape), classes))


def _build_custom(maker: str | Callable[..., Any], input_shape: Shape, classes: int) -> nn.Module:
    """Call a class or a function, with `input_shape` and `classes` if it takes them."""
    name = maker if isinstance(maker, str) else getattr(maker, "__name__", repr(maker))
    function = _find(maker) if isinstance(maker, str) else maker
    if isinstance(function, nn.Module) or not callable(function):
        raise TypeError(f"{name} must be a class or a function that makes a model")
    signature = inspect.signature(function)
    given = {"input_shape": input_shape, "classes": classes}
    if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
        given = {key: value for key, value in given.items() if key in signature.parameters}
    try:
        signature.bind(**given)
    except TypeError as error:
        raise TypeError(f"{name} is given only input_shape and classes, and is {error}") from None
    model = function(**given)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must make a minidl.nn.Module, but made a {type(model).__name__}")
    return model


def _find(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    if not (place and attribute.isidentifier()):
        raise ValueError(f"a model of your own is named {OWN_MODEL_FORMS}, got {name!r}")
    path, is_file = Path(place).expanduser(), place.endswith(".py")
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:  # last, so that its files import each other, but hide no library
        sys.path.append(folder)
    module = _run_file(path) if is_file else _import(place)
    if not hasattr(module, attribute):
        raise ValueError(f"{place} defines no {attribute}")
    return getattr(module, attribute)


def _run_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path} to take the model from")
    spec = importlib.util.spec_from_file_location(f"minidl_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is one of the module's own imports
            raise
        raise ValueError(
            f"there is no module {name} to take the model from. Use {OWN_MODEL_FORMS}"
        ) from None

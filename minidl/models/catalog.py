"""The built-in models by name. A name's layers never change: saved runs are rebuilt from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from minidl import nn
from minidl.data import Augment
from minidl.models import networks
from minidl.models.pretrained import resnet_classifier
from minidl.shapes import Shape


@dataclass(frozen=True)
class Recipe:
    """A network, and the defaults with which `minidl train` trains it."""

    network: Callable[[Shape, int], nn.Sequential]
    epochs: int
    batch_size: int
    lr: float
    augment: Augment | None = None


MODELS = {
    "small": Recipe(networks.small, epochs=5, batch_size=64, lr=0.005),
    "lenet": Recipe(networks.lenet, epochs=5, batch_size=64, lr=0.005),
    "deep": Recipe(networks.deep, 12, 128, 0.005, Augment(shift=2, rotate=10, scale=0.1)),
}


# Large models, which suit only some data
OTHER_MODELS = {"resnet18": Recipe(resnet_classifier, epochs=5, batch_size=32, lr=0.001)}


def recipe_for(name: str) -> Recipe:
    """The built-in model called `name`."""
    known = MODELS | OTHER_MODELS
    if name not in known:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(known)}")
    return known[name]


def build(name: str, input_shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Sequential:
    """A new model that maps `(N, *input_shape)` images, from 0 to 1, to scores `(N, classes)`.

    In each of MODELS the first layer is a `Standardize`. Fit that to your data with
    `model[0].adapt(dataset)`.
    """
    if len(input_shape) != 3:
        raise ValueError(f"the built-in models take images (C, H, W), got {tuple(input_shape)}")
    return recipe_for(name).network(tuple(input_shape), classes)

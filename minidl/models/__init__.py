"""The networks that `minidl train` knows by name, each with its recipe, and ResNet-18."""

from minidl.models.catalog import MODELS, Recipe, build
from minidl.models.networks import Standardize
from minidl.models.resnet import resnet18

__all__ = ["MODELS", "Recipe", "Standardize", "build", "resnet18"]

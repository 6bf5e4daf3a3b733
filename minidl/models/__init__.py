"""The networks that `minidl train` knows by name, each with its recipe, and ResNet-18."""

from minidl.models.catalog import MODELS, Recipe, build
from minidl.models.resnet import resnet18
from minidl.models.standardize import Standardize

__all__ = ["MODELS", "Recipe", "Standardize", "build", "resnet18"]

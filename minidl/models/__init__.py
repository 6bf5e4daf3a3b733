"""The networks that `minidl train` knows by name, each with its recipe."""

from minidl.models.catalog import MODELS, Recipe, build
from minidl.models.mobilenet import mobilenetv3_small
from minidl.models.networks import Standardize
from minidl.models.resnet import resnet18

__all__ = ["MODELS", "Recipe", "Standardize", "build", "mobilenetv3_small", "resnet18"]

"""The networks that `minidl train` knows by name, each with the recipe that suits it."""

from minidl.models.catalog import MODELS, Recipe, build
from minidl.models.standardize import Standardize

__all__ = ["MODELS", "Recipe", "Standardize", "build"]

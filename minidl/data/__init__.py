"""Data sets, the files that they come from, and batches of them."""

from minidl._support.extras import submodules_on_demand
from minidl.data.augment import Augment
from minidl.data.dataset import Dataset
from minidl.data.loader import BalancedSampler, DataLoader
from minidl.data.sources import load

__all__ = ["Augment", "BalancedSampler", "DataLoader", "Dataset", "load"]
__getattr__ = submodules_on_demand(__name__)

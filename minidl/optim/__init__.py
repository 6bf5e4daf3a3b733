"""Optimisers and learning-rate schedules. Their arguments and their results follow PyTorch."""

from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.optim.adam import Adam as Adam
from minidl.optim.adam import AdamW as AdamW
from minidl.optim.averaging import EMA as EMA
from minidl.optim.clipping import clip_grad_norm as clip_grad_norm
from minidl.optim.optimizer import Optimizer as Optimizer
from minidl.optim.rmsprop import Adadelta as Adadelta
from minidl.optim.rmsprop import RMSprop as RMSprop
from minidl.optim.schedules import CosineAnnealingLR as CosineAnnealingLR
from minidl.optim.schedules import ExponentialLR as ExponentialLR
from minidl.optim.schedules import LambdaLR as LambdaLR
from minidl.optim.schedules import LinearLR as LinearLR
from minidl.optim.schedules import MultiStepLR as MultiStepLR
from minidl.optim.schedules import OneCycleLR as OneCycleLR
from minidl.optim.schedules import ReduceLROnPlateau as ReduceLROnPlateau
from minidl.optim.schedules import Schedule as Schedule
from minidl.optim.schedules import SequentialLR as SequentialLR
from minidl.optim.schedules import StepLR as StepLR
from minidl.optim.sgd import SGD as SGD

if not TYPE_CHECKING:  # a type checker reads the imports above, and must accept no other name
    __all__ = [name for name in dir() if callable(globals()[name])]

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "optim", __all__)

"""Optimisers and learning-rate schedules. Their arguments and their results follow PyTorch."""

# ruff: noqa: I001, RUF022 (the names are grouped by module)
from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.optim.adam import Adam, AdamW
from minidl.optim.averaging import EMA
from minidl.optim.clipping import clip_grad_norm
from minidl.optim.optimizer import Optimizer
from minidl.optim.rmsprop import Adadelta, RMSprop
from minidl.optim.schedules import CosineAnnealingLR, ExponentialLR, LambdaLR, LinearLR, MultiStepLR
from minidl.optim.schedules import OneCycleLR, ReduceLROnPlateau, Schedule, SequentialLR, StepLR
from minidl.optim.sgd import SGD

__all__ = ["Adam", "AdamW", "EMA", "clip_grad_norm", "Optimizer", "Adadelta", "RMSprop", "SGD"]
__all__ += ["CosineAnnealingLR", "ExponentialLR", "LambdaLR", "LinearLR", "MultiStepLR"]
__all__ += ["OneCycleLR", "ReduceLROnPlateau", "Schedule", "SequentialLR", "StepLR"]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "optim", __all__)

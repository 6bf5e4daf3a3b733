"""Optimisers and learning-rate schedules. Their arguments and their results follow PyTorch."""

from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.optim.adam import Adam, AdamW
from minidl.optim.averaging import EMA
from minidl.optim.clipping import clip_grad_norm
from minidl.optim.optimizer import Optimizer
from minidl.optim.rmsprop import Adadelta, RMSprop
from minidl.optim.schedules import (
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    Schedule,
    SequentialLR,
    StepLR,
)
from minidl.optim.sgd import SGD

__all__ = [
    "EMA",
    "SGD",
    "Adadelta",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "Optimizer",
    "RMSprop",
    "ReduceLROnPlateau",
    "Schedule",
    "SequentialLR",
    "StepLR",
    "clip_grad_norm",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "optim", __all__)

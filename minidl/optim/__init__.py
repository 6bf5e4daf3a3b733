"""Optimisers and learning-rate schedules. Their arguments and their results follow PyTorch."""

from minidl.optim.algorithms import SGD, Adadelta, Adam, AdamW, RMSprop
from minidl.optim.clipping import clip_grad_norm
from minidl.optim.optimizer import Optimizer
from minidl.optim.schedules import CosineAnnealingLR, OneCycleLR, Schedule, StepLR

__all__ = [
    "SGD",
    "Adadelta",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "OneCycleLR",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "StepLR",
    "clip_grad_norm",
]

"""Modules and layers. Argument names, defaults, weights and `state_dict` keys follow PyTorch."""

from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.nn import functional, init
from minidl.nn.activations import (
    ELU,
    GELU,
    Dropout,
    Dropout2D,
    Hardsigmoid,
    Hardswish,
    Identity,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from minidl.nn.attention import MultiheadAttention
from minidl.nn.convolution import (
    Conv1D,
    Conv2D,
    Conv3D,
    ConvTranspose1D,
    ConvTranspose2D,
    ConvTranspose3D,
)
from minidl.nn.linear import Embedding, Flatten, Linear, Unflatten
from minidl.nn.module import Layer, Module, Parameter, Sequential
from minidl.nn.normalization import (
    BatchNorm1D,
    BatchNorm2D,
    BatchNorm3D,
    GroupNorm,
    InstanceNorm2D,
    LayerNorm,
)
from minidl.nn.pooling import (
    AdaptiveAvgPool2D,
    AdaptiveMaxPool2D,
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool2D,
    GlobalMaxPool2D,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)
from minidl.nn.upsampling import MaxUnpool2D, PixelShuffle, UpSampling2D

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool2D",
    "AdaptiveMaxPool2D",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "ConvTranspose3D",
    "Dropout",
    "Dropout2D",
    "Embedding",
    "Flatten",
    "GlobalAvgPool2D",
    "GlobalMaxPool2D",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Identity",
    "InstanceNorm2D",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxUnpool2D",
    "Module",
    "MultiheadAttention",
    "PReLU",
    "Parameter",
    "PixelShuffle",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "UpSampling2D",
    "functional",
    "init",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "nn", __all__)

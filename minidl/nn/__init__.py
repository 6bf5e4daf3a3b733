"""Modules and layers. Argument names, defaults, weights and `state_dict` keys follow PyTorch."""

# ruff: noqa: I001, RUF022 (the names are grouped by module)
from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.nn import functional, init
from minidl.nn.activations import ELU, GELU, Dropout, Dropout2D, Hardsigmoid, Hardswish, Identity
from minidl.nn.activations import LeakyReLU, LogSoftmax, PReLU, ReLU, ReLU6, Sigmoid, SiLU, Softmax
from minidl.nn.activations import Softplus, Tanh
from minidl.nn.attention import MultiheadAttention
from minidl.nn.convolution import Conv1D, Conv2D, Conv3D, ConvTranspose1D, ConvTranspose2D
from minidl.nn.convolution import ConvTranspose3D
from minidl.nn.linear import Embedding, Flatten, Linear, Unflatten
from minidl.nn.module import Layer, Module, Parameter, Sequential
from minidl.nn.normalization import BatchNorm1D, BatchNorm2D, BatchNorm3D, GroupNorm, InstanceNorm2D
from minidl.nn.normalization import LayerNorm
from minidl.nn.pooling import AdaptiveAvgPool2D, AdaptiveMaxPool2D, AvgPool1D, AvgPool2D, AvgPool3D
from minidl.nn.pooling import GlobalAvgPool2D, GlobalMaxPool2D, MaxPool1D, MaxPool2D, MaxPool3D
from minidl.nn.upsampling import MaxUnpool2D, PixelShuffle, UpSampling2D

__all__ = ["functional", "init", "ELU", "GELU", "Dropout", "Dropout2D", "Hardsigmoid", "Hardswish"]
__all__ += ["Identity", "LeakyReLU", "LogSoftmax", "PReLU", "ReLU", "ReLU6", "Sigmoid", "SiLU"]
__all__ += ["Softmax", "Softplus", "Tanh", "MultiheadAttention", "Conv1D", "Conv2D", "Conv3D"]
__all__ += ["ConvTranspose1D", "ConvTranspose2D", "ConvTranspose3D", "Embedding", "Flatten"]
__all__ += ["Linear", "Unflatten", "Layer", "Module", "Parameter", "Sequential", "BatchNorm1D"]
__all__ += ["BatchNorm2D", "BatchNorm3D", "GroupNorm", "InstanceNorm2D", "LayerNorm"]
__all__ += ["AdaptiveAvgPool2D", "AdaptiveMaxPool2D", "AvgPool1D", "AvgPool2D", "AvgPool3D"]
__all__ += ["GlobalAvgPool2D", "GlobalMaxPool2D", "MaxPool1D", "MaxPool2D", "MaxPool3D"]
__all__ += ["MaxUnpool2D", "PixelShuffle", "UpSampling2D"]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "nn", __all__)

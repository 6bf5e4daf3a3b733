"""Modules and layers. Argument names, defaults, weights and `state_dict` keys follow PyTorch."""

from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.nn import functional as functional
from minidl.nn import init as init
from minidl.nn.activations import ELU as ELU
from minidl.nn.activations import GELU as GELU
from minidl.nn.activations import Dropout as Dropout
from minidl.nn.activations import Dropout2D as Dropout2D
from minidl.nn.activations import Hardsigmoid as Hardsigmoid
from minidl.nn.activations import Hardswish as Hardswish
from minidl.nn.activations import Identity as Identity
from minidl.nn.activations import LeakyReLU as LeakyReLU
from minidl.nn.activations import LogSoftmax as LogSoftmax
from minidl.nn.activations import PReLU as PReLU
from minidl.nn.activations import ReLU as ReLU
from minidl.nn.activations import ReLU6 as ReLU6
from minidl.nn.activations import Sigmoid as Sigmoid
from minidl.nn.activations import SiLU as SiLU
from minidl.nn.activations import Softmax as Softmax
from minidl.nn.activations import Softplus as Softplus
from minidl.nn.activations import Tanh as Tanh
from minidl.nn.attention import MultiheadAttention as MultiheadAttention
from minidl.nn.convolution import Conv1D as Conv1D
from minidl.nn.convolution import Conv2D as Conv2D
from minidl.nn.convolution import Conv3D as Conv3D
from minidl.nn.convolution import ConvTranspose1D as ConvTranspose1D
from minidl.nn.convolution import ConvTranspose2D as ConvTranspose2D
from minidl.nn.convolution import ConvTranspose3D as ConvTranspose3D
from minidl.nn.linear import Embedding as Embedding
from minidl.nn.linear import Flatten as Flatten
from minidl.nn.linear import Linear as Linear
from minidl.nn.linear import Unflatten as Unflatten
from minidl.nn.module import Layer as Layer
from minidl.nn.module import Module as Module
from minidl.nn.module import Parameter as Parameter
from minidl.nn.module import Sequential as Sequential
from minidl.nn.normalization import BatchNorm1D as BatchNorm1D
from minidl.nn.normalization import BatchNorm2D as BatchNorm2D
from minidl.nn.normalization import BatchNorm3D as BatchNorm3D
from minidl.nn.normalization import GroupNorm as GroupNorm
from minidl.nn.normalization import InstanceNorm2D as InstanceNorm2D
from minidl.nn.normalization import LayerNorm as LayerNorm
from minidl.nn.pooling import AdaptiveAvgPool2D as AdaptiveAvgPool2D
from minidl.nn.pooling import AdaptiveMaxPool2D as AdaptiveMaxPool2D
from minidl.nn.pooling import AvgPool1D as AvgPool1D
from minidl.nn.pooling import AvgPool2D as AvgPool2D
from minidl.nn.pooling import AvgPool3D as AvgPool3D
from minidl.nn.pooling import GlobalAvgPool2D as GlobalAvgPool2D
from minidl.nn.pooling import GlobalMaxPool2D as GlobalMaxPool2D
from minidl.nn.pooling import MaxPool1D as MaxPool1D
from minidl.nn.pooling import MaxPool2D as MaxPool2D
from minidl.nn.pooling import MaxPool3D as MaxPool3D
from minidl.nn.upsampling import MaxUnpool2D as MaxUnpool2D
from minidl.nn.upsampling import PixelShuffle as PixelShuffle
from minidl.nn.upsampling import UpSampling2D as UpSampling2D

if not TYPE_CHECKING:  # a type checker reads the imports above, and must accept no other name
    __all__ = [name for name in dir() if callable(globals()[name])]
    __all__ += ["functional", "init"]

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "nn", __all__)

"""What the layers compute, as functions. Each checks its arguments and applies ops.

Images are `(N, C, *size)`, or `(N, *size, C)` with `data_format="NHWC"`. The input's rank says
whether there are 1, 2 or 3 spatial axes. Weights have PyTorch's layout in both formats.
"""

from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.nn.functional.activations import dropout as dropout
from minidl.nn.functional.activations import dropout2d as dropout2d
from minidl.nn.functional.activations import elu as elu
from minidl.nn.functional.activations import gelu as gelu
from minidl.nn.functional.activations import hardsigmoid as hardsigmoid
from minidl.nn.functional.activations import hardswish as hardswish
from minidl.nn.functional.activations import leaky_relu as leaky_relu
from minidl.nn.functional.activations import log_softmax as log_softmax
from minidl.nn.functional.activations import prelu as prelu
from minidl.nn.functional.activations import relu as relu
from minidl.nn.functional.activations import relu6 as relu6
from minidl.nn.functional.activations import sigmoid as sigmoid
from minidl.nn.functional.activations import silu as silu
from minidl.nn.functional.activations import softmax as softmax
from minidl.nn.functional.activations import softplus as softplus
from minidl.nn.functional.activations import tanh as tanh
from minidl.nn.functional.attention import (
    scaled_dot_product_attention as scaled_dot_product_attention,
)
from minidl.nn.functional.convolution import col2im as col2im
from minidl.nn.functional.convolution import conv as conv
from minidl.nn.functional.convolution import conv2d as conv2d
from minidl.nn.functional.convolution import conv_transpose as conv_transpose
from minidl.nn.functional.convolution import im2col as im2col
from minidl.nn.functional.linear import embedding as embedding
from minidl.nn.functional.linear import linear as linear
from minidl.nn.functional.linear import one_hot as one_hot
from minidl.nn.functional.losses import binary_cross_entropy as binary_cross_entropy
from minidl.nn.functional.losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
)
from minidl.nn.functional.losses import cross_entropy as cross_entropy
from minidl.nn.functional.losses import huber_loss as huber_loss
from minidl.nn.functional.losses import kl_div as kl_div
from minidl.nn.functional.losses import l1_loss as l1_loss
from minidl.nn.functional.losses import mse_loss as mse_loss
from minidl.nn.functional.losses import nll_loss as nll_loss
from minidl.nn.functional.losses import smooth_l1_loss as smooth_l1_loss
from minidl.nn.functional.normalization import batch_norm as batch_norm
from minidl.nn.functional.normalization import cosine_similarity as cosine_similarity
from minidl.nn.functional.normalization import group_norm as group_norm
from minidl.nn.functional.normalization import instance_norm as instance_norm
from minidl.nn.functional.normalization import layer_norm as layer_norm
from minidl.nn.functional.normalization import normalize as normalize
from minidl.nn.functional.pooling import adaptive_avg_pool as adaptive_avg_pool
from minidl.nn.functional.pooling import adaptive_max_pool as adaptive_max_pool
from minidl.nn.functional.pooling import avg_pool as avg_pool
from minidl.nn.functional.pooling import avg_pool2d as avg_pool2d
from minidl.nn.functional.pooling import global_avg_pool as global_avg_pool
from minidl.nn.functional.pooling import global_max_pool as global_max_pool
from minidl.nn.functional.pooling import max_pool as max_pool
from minidl.nn.functional.pooling import max_pool2d as max_pool2d
from minidl.nn.functional.pooling import max_unpool as max_unpool
from minidl.nn.functional.resizing import interpolate as interpolate
from minidl.nn.functional.resizing import pixel_shuffle as pixel_shuffle
from minidl.nn.functional.resizing import pixel_unshuffle as pixel_unshuffle

if not TYPE_CHECKING:  # a type checker reads the imports above, and must accept no other name
    __all__ = [name for name in dir() if callable(globals()[name])]

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "F", __all__)

"""What the layers compute, as functions. Each checks its arguments and applies ops.

Images are `(N, C, *size)`, or `(N, *size, C)` with `data_format="NHWC"`. The input's rank says
whether there are 1, 2 or 3 spatial axes. Weights have PyTorch's layout in both formats.
"""

# ruff: noqa: I001, RUF022 (the names are grouped by module)
from typing import TYPE_CHECKING

from minidl.core import torch_hints
from minidl.nn.functional.activations import dropout, dropout2d, elu, gelu, hardsigmoid, hardswish
from minidl.nn.functional.activations import leaky_relu, log_softmax, prelu, relu, relu6, sigmoid
from minidl.nn.functional.activations import silu, softmax, softplus, tanh
from minidl.nn.functional.attention import scaled_dot_product_attention
from minidl.nn.functional.convolution import col2im, conv, conv2d, conv_transpose, im2col
from minidl.nn.functional.linear import embedding, linear, one_hot
from minidl.nn.functional.losses import binary_cross_entropy, binary_cross_entropy_with_logits
from minidl.nn.functional.losses import cross_entropy, huber_loss, kl_div, l1_loss, mse_loss
from minidl.nn.functional.losses import nll_loss, smooth_l1_loss
from minidl.nn.functional.normalization import batch_norm, cosine_similarity, group_norm
from minidl.nn.functional.normalization import instance_norm, layer_norm, normalize
from minidl.nn.functional.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, avg_pool2d
from minidl.nn.functional.pooling import global_avg_pool, global_max_pool, max_pool, max_pool2d
from minidl.nn.functional.pooling import max_unpool
from minidl.nn.functional.resizing import interpolate, pixel_shuffle, pixel_unshuffle

__all__ = ["dropout", "dropout2d", "elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu"]
__all__ += ["log_softmax", "prelu", "relu", "relu6", "sigmoid", "silu", "softmax", "softplus"]
__all__ += ["tanh", "scaled_dot_product_attention", "col2im", "conv", "conv2d", "conv_transpose"]
__all__ += ["im2col", "embedding", "linear", "one_hot", "binary_cross_entropy"]
__all__ += ["binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "kl_div", "l1_loss"]
__all__ += ["mse_loss", "nll_loss", "smooth_l1_loss", "batch_norm", "cosine_similarity"]
__all__ += ["group_norm", "instance_norm", "layer_norm", "normalize", "adaptive_avg_pool"]
__all__ += ["adaptive_max_pool", "avg_pool", "avg_pool2d", "global_avg_pool", "global_max_pool"]
__all__ += ["max_pool", "max_pool2d", "max_unpool", "interpolate", "pixel_shuffle"]
__all__ += ["pixel_unshuffle"]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> None:
        torch_hints.missing_name(__name__, name, "F", __all__)

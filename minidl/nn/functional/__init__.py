"""What the layers compute, as functions. Each checks its arguments and applies ops.

Images are `(N, C, *size)`, or `(N, *size, C)` with `data_format="NHWC"`. The input's rank says
whether there are 1, 2 or 3 spatial axes. Weights have PyTorch's layout in both formats.
"""

from minidl.nn.functional.activations import (
    dropout,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from minidl.nn.functional.convolution import col2im, conv, conv2d, conv_transpose, im2col
from minidl.nn.functional.linear import linear
from minidl.nn.functional.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
    nll_loss,
)
from minidl.nn.functional.normalization import batch_norm, layer_norm
from minidl.nn.functional.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    avg_pool2d,
    global_avg_pool,
    global_max_pool,
    max_pool,
    max_pool2d,
)
from minidl.nn.functional.resizing import interpolate

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "col2im",
    "conv",
    "conv2d",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "im2col",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]

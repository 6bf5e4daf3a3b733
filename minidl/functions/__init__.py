"""Functions that make tensors and compute with them. `minidl` itself exports them."""

from minidl.functions.creation import (
    arange,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from minidl.functions.elementwise import (
    abs,
    allclose,
    ceil,
    cos,
    exp,
    floor,
    isfinite,
    isnan,
    log,
    log1p,
    round,
    sign,
    sin,
    sqrt,
    tanh,
)
from minidl.functions.joining import concatenate, pad, stack
from minidl.functions.products import einsum, matmul
from minidl.functions.random import rand, randint, randn, randn_like, randperm
from minidl.functions.rearranging import expand_dims, flip, repeat, roll, split
from minidl.functions.reducing import cumprod, cumsum, logsumexp, norm, prod
from minidl.functions.selecting import maximum, minimum, where
from minidl.functions.sorting import argsort, sort, take_along_axis, topk

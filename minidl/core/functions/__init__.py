"""Functions that make tensors and compute with them. `minidl` itself exports them."""

from minidl.core.functions.creation import (
    arange,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    rand,
    randint,
    randn,
    randn_like,
    randperm,
    tensor,
    zeros,
    zeros_like,
)
from minidl.core.functions.elementwise import (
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
    maximum,
    minimum,
    round,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from minidl.core.functions.joining import concatenate, pad, stack
from minidl.core.functions.products import einsum, matmul
from minidl.core.functions.rearranging import (
    argsort,
    expand_dims,
    flip,
    repeat,
    roll,
    sort,
    split,
    take_along_axis,
    topk,
)
from minidl.core.functions.reducing import cumprod, cumsum, logsumexp, norm, prod

"""Functions that make tensors and compute with them. `minidl` itself exports them."""

# ruff: noqa: I001, RUF022 (the names are grouped by module)
from minidl.core.functions.creation import arange, eye, from_dlpack, full, full_like, linspace, ones
from minidl.core.functions.creation import ones_like, rand, randint, randn, randn_like, randperm
from minidl.core.functions.creation import tensor, zeros, zeros_like
from minidl.core.functions.elementwise import abs, allclose, ceil, cos, exp, floor, isfinite, isnan
from minidl.core.functions.elementwise import log, log1p, maximum, minimum, round, sign, sin, sqrt
from minidl.core.functions.elementwise import tanh, where
from minidl.core.functions.products import einsum, matmul
from minidl.core.functions.rearranging import argsort, concatenate, expand_dims, flip, pad, repeat
from minidl.core.functions.rearranging import roll, sort, split, stack, take_along_axis, topk
from minidl.core.functions.reducing import cumprod, cumsum, logsumexp, norm, prod

__all__ = ["arange", "eye", "from_dlpack", "full", "full_like", "linspace", "ones", "ones_like"]
__all__ += ["rand", "randint", "randn", "randn_like", "randperm", "tensor", "zeros", "zeros_like"]
__all__ += ["abs", "allclose", "ceil", "cos", "exp", "floor", "isfinite", "isnan", "log", "log1p"]
__all__ += ["maximum", "minimum", "round", "sign", "sin", "sqrt", "tanh", "where", "einsum"]
__all__ += ["matmul", "argsort", "concatenate", "expand_dims", "flip", "pad", "repeat", "roll"]
__all__ += ["sort", "split", "stack", "take_along_axis", "topk", "cumprod", "cumsum", "logsumexp"]
__all__ += ["norm", "prod"]

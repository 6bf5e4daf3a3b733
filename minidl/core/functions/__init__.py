"""Functions that make tensors and compute with them. `minidl` itself exports them."""

from typing import TYPE_CHECKING

from minidl.core.functions.creation import arange as arange
from minidl.core.functions.creation import eye as eye
from minidl.core.functions.creation import from_dlpack as from_dlpack
from minidl.core.functions.creation import full as full
from minidl.core.functions.creation import full_like as full_like
from minidl.core.functions.creation import linspace as linspace
from minidl.core.functions.creation import ones as ones
from minidl.core.functions.creation import ones_like as ones_like
from minidl.core.functions.creation import rand as rand
from minidl.core.functions.creation import randint as randint
from minidl.core.functions.creation import randn as randn
from minidl.core.functions.creation import randn_like as randn_like
from minidl.core.functions.creation import randperm as randperm
from minidl.core.functions.creation import tensor as tensor
from minidl.core.functions.creation import zeros as zeros
from minidl.core.functions.creation import zeros_like as zeros_like
from minidl.core.functions.elementwise import abs as abs
from minidl.core.functions.elementwise import allclose as allclose
from minidl.core.functions.elementwise import ceil as ceil
from minidl.core.functions.elementwise import cos as cos
from minidl.core.functions.elementwise import exp as exp
from minidl.core.functions.elementwise import floor as floor
from minidl.core.functions.elementwise import isfinite as isfinite
from minidl.core.functions.elementwise import isnan as isnan
from minidl.core.functions.elementwise import log as log
from minidl.core.functions.elementwise import log1p as log1p
from minidl.core.functions.elementwise import maximum as maximum
from minidl.core.functions.elementwise import minimum as minimum
from minidl.core.functions.elementwise import round as round
from minidl.core.functions.elementwise import sign as sign
from minidl.core.functions.elementwise import sin as sin
from minidl.core.functions.elementwise import sqrt as sqrt
from minidl.core.functions.elementwise import tanh as tanh
from minidl.core.functions.elementwise import where as where
from minidl.core.functions.products import einsum as einsum
from minidl.core.functions.products import matmul as matmul
from minidl.core.functions.rearranging import argsort as argsort
from minidl.core.functions.rearranging import concatenate as concatenate
from minidl.core.functions.rearranging import expand_dims as expand_dims
from minidl.core.functions.rearranging import flip as flip
from minidl.core.functions.rearranging import pad as pad
from minidl.core.functions.rearranging import repeat as repeat
from minidl.core.functions.rearranging import roll as roll
from minidl.core.functions.rearranging import sort as sort
from minidl.core.functions.rearranging import split as split
from minidl.core.functions.rearranging import stack as stack
from minidl.core.functions.rearranging import take_along_axis as take_along_axis
from minidl.core.functions.rearranging import topk as topk
from minidl.core.functions.reducing import cumprod as cumprod
from minidl.core.functions.reducing import cumsum as cumsum
from minidl.core.functions.reducing import logsumexp as logsumexp
from minidl.core.functions.reducing import norm as norm
from minidl.core.functions.reducing import prod as prod

if not TYPE_CHECKING:  # a type checker reads the imports above
    __all__ = [name for name in dir() if callable(globals()[name])]

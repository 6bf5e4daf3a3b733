"""minidl: a deep-learning framework small enough to read and fast enough to use."""

import sys
from typing import TYPE_CHECKING, Any

from minidl import _moved, data, nn, optim  # noqa: F401
from minidl.autograd import grad, gradcheck, jvp
from minidl.backend import (
    Backend,
    available_backends,
    get_backend,
    get_num_threads,
    set_backend,
    set_num_threads,
    use_backend,
)
from minidl.extras import submodules_on_demand
from minidl.functions import abs as abs
from minidl.functions import (
    allclose,
    arange,
    argsort,
    ceil,
    concatenate,
    cos,
    cumprod,
    cumsum,
    einsum,
    exp,
    expand_dims,
    eye,
    flip,
    floor,
    from_dlpack,
    full,
    full_like,
    isfinite,
    isnan,
    linspace,
    log,
    log1p,
    logsumexp,
    matmul,
    maximum,
    minimum,
    norm,
    ones,
    ones_like,
    pad,
    prod,
    rand,
    randint,
    randn,
    randn_like,
    randperm,
    repeat,
    roll,
    sign,
    sin,
    sort,
    split,
    sqrt,
    stack,
    take_along_axis,
    tanh,
    tensor,
    topk,
    where,
    zeros,
    zeros_like,
)
from minidl.functions import round as round
from minidl.habits import errors as _habits
from minidl.rng import get_rng_state, manual_seed, set_rng_state
from minidl.serialization import load, save
from minidl.tape import Op, enable_grad, no_grad
from minidl.tensor import Tensor

if TYPE_CHECKING:
    from minidl import explain, export, models, training
    from minidl.compiler import compile
    from minidl.explain import Tape, detect_anomaly
    from minidl.explain.summary import summary
    from minidl.training import evaluate, fit

__version__ = "0.1.0"

# Without `abs` and `round`, so that `from minidl import *` leaves Python's own alone.
__all__ = [
    "Backend",
    "Op",
    "Tape",
    "Tensor",
    "allclose",
    "arange",
    "argsort",
    "available_backends",
    "ceil",
    "compile",
    "concatenate",
    "cos",
    "cumprod",
    "cumsum",
    "data",
    "detect_anomaly",
    "einsum",
    "enable_grad",
    "evaluate",
    "exp",
    "expand_dims",
    "explain",
    "export",
    "eye",
    "fit",
    "flip",
    "floor",
    "from_dlpack",
    "full",
    "full_like",
    "get_backend",
    "get_num_threads",
    "get_rng_state",
    "grad",
    "gradcheck",
    "isfinite",
    "isnan",
    "jvp",
    "linspace",
    "load",
    "log",
    "log1p",
    "logsumexp",
    "manual_seed",
    "matmul",
    "maximum",
    "minimum",
    "models",
    "nn",
    "no_grad",
    "norm",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "prod",
    "rand",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "repeat",
    "roll",
    "save",
    "set_backend",
    "set_num_threads",
    "set_rng_state",
    "sign",
    "sin",
    "sort",
    "split",
    "sqrt",
    "stack",
    "summary",
    "take_along_axis",
    "tanh",
    "tensor",
    "topk",
    "training",
    "use_backend",
    "where",
    "zeros",
    "zeros_like",
]

# The upper layers load on first use, which keeps `import minidl` quick.
_submodule = submodules_on_demand(__name__)
_HOMES = {
    "compile": "compiler",
    "Tape": "explain",
    "detect_anomaly": "explain",
    "summary": "explain",
    "evaluate": "training",
    "fit": "training",
}


def __getattr__(name: str) -> Any:
    return getattr(_submodule(_HOMES[name]), name) if name in _HOMES else _submodule(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_habits.install(sys.modules[__name__])

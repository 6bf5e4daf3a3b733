"""minidl: a deep-learning framework small enough to read and fast enough to use."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING, Any

from minidl import nn, optim
from minidl._support import moved as _moved  # noqa: F401
from minidl._support.extras import submodules_on_demand
from minidl.core import torch_hints
from minidl.core.backends import available_backends, get_backend, set_backend, use_backend
from minidl.core.engine import Op, enable_grad, no_grad
from minidl.core.functions import *  # zeros, exp, stack and NumPy's other functions
from minidl.core.grad import grad, jvp
from minidl.core.rng import get_rng_state, manual_seed, set_rng_state
from minidl.core.tensor import Tensor
from minidl.nn.serialization import load, save

if TYPE_CHECKING:
    from minidl import data, explain, export, models, training
    from minidl.backend import Backend, get_num_threads, set_num_threads
    from minidl.compiler import compile
    from minidl.explain import Tape, detect_anomaly
    from minidl.explain.gradcheck import gradcheck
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

# The speed tier and the tools load on first use, so the framework runs without them.
_submodule = submodules_on_demand(__name__)
_HOMES = {
    **dict.fromkeys(["Backend", "get_num_threads", "set_num_threads"], "backend"),
    **dict.fromkeys(["Tape", "detect_anomaly", "summary"], "explain"),
    **dict.fromkeys(["evaluate", "fit"], "training"),
    "compile": "compiler",
    "gradcheck": "explain.gradcheck",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"minidl.{_HOMES[name]}"), name)
    try:
        return _submodule(name)
    except AttributeError:
        methods = [name for name, value in vars(Tensor).items() if callable(value)]
        torch_hints.missing_name(__name__, name, "minidl", methods)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

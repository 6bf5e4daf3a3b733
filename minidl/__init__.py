"""minidl: a deep-learning framework small enough to read and fast enough to use."""

import importlib
from typing import TYPE_CHECKING, Any

from minidl import nn, optim
from minidl._support import moved as _moved  # noqa: F401
from minidl._support.extras import submodules_on_demand
from minidl.core import functions as _functions
from minidl.core import torch_hints
from minidl.core.backends import available_backends, get_backend, set_backend, use_backend
from minidl.core.engine import Op, enable_grad, no_grad
from minidl.core.functions import *  # noqa: F403 (zeros, exp, stack and the like)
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

# The speed tier and the tools load on first use, so the framework runs without them.
_submodule = submodules_on_demand(__name__)
_HOMES = {
    **dict.fromkeys(["Backend", "get_num_threads", "set_num_threads"], "backend"),
    **dict.fromkeys(["Tape", "detect_anomaly", "summary"], "explain"),
    **dict.fromkeys(["evaluate", "fit"], "training"),
    "compile": "compiler",
    "gradcheck": "explain.gradcheck",
}

__all__ = ["Op", "Tensor", "enable_grad", "grad", "jvp", "load", "nn", "no_grad", "optim", "save"]
__all__ += ["available_backends", "get_backend", "set_backend", "use_backend"]
__all__ += ["get_rng_state", "manual_seed", "set_rng_state"]
__all__ += ["Backend", "compile", "get_num_threads", "set_num_threads"]
__all__ += ["data", "evaluate", "export", "fit", "models", "training"]
__all__ += ["Tape", "detect_anomaly", "explain", "gradcheck", "summary"]
# Without `abs` and `round`, so that `from minidl import *` leaves Python's own alone.
__all__ += [name for name in _functions.__all__ if name not in ("abs", "round")]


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

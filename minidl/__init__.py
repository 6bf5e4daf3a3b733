"""minidl: a deep-learning framework small enough to read and fast enough to use."""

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
from minidl.functions import (
    arange,
    concatenate,
    from_dlpack,
    full,
    maximum,
    minimum,
    ones,
    pad,
    rand,
    randn,
    stack,
    tensor,
    where,
    zeros,
)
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

__all__ = [
    "Backend",
    "Op",
    "Tape",
    "Tensor",
    "arange",
    "available_backends",
    "compile",
    "concatenate",
    "data",
    "detect_anomaly",
    "enable_grad",
    "evaluate",
    "explain",
    "export",
    "fit",
    "from_dlpack",
    "full",
    "get_backend",
    "get_num_threads",
    "get_rng_state",
    "grad",
    "gradcheck",
    "jvp",
    "load",
    "manual_seed",
    "maximum",
    "minimum",
    "models",
    "nn",
    "no_grad",
    "ones",
    "optim",
    "pad",
    "rand",
    "randn",
    "save",
    "set_backend",
    "set_num_threads",
    "set_rng_state",
    "stack",
    "summary",
    "tensor",
    "training",
    "use_backend",
    "where",
    "zeros",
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

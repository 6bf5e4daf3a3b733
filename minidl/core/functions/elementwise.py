"""NumPy's functions of each element. Each result has the shape of its broadcast inputs."""

import math
from collections.abc import Callable

import numpy as np

from minidl.core import Operand, Tensor, as_float, as_tensor, as_tensors, is_integer
from minidl.core.ops import arithmetic, elementwise


def _as_function(method: Callable[[Tensor], Tensor]) -> Callable[[Operand], Tensor]:
    """A method of Tensor as a function, which also takes arrays and numbers."""

    def function(x: Operand) -> Tensor:
        return method(as_tensor(x))

    function.__name__ = function.__qualname__ = method.__name__
    function.__doc__ = method.__doc__
    return function


exp, log, sqrt, abs = map(_as_function, [Tensor.exp, Tensor.log, Tensor.sqrt, Tensor.abs])
sin, cos, tanh = map(_as_function, [Tensor.sin, Tensor.cos, Tensor.tanh])


def log1p(x: Operand) -> Tensor:
    """`log(1 + x)` for each element, which stays exact for a tiny `x`."""
    return as_float(x).apply(elementwise.Log1p())


def sign(x: Operand) -> Tensor:
    """-1, 0 or 1 for each element. Its gradient is zero."""
    x = as_tensor(x)
    return x.copy() if x.dtype == bool else x.apply(elementwise.Staircase("sign"))


def floor(x: Operand) -> Tensor:
    """Each element rounded down. Its gradient is zero."""
    return _rounded(as_tensor(x), "floor")


def ceil(x: Operand) -> Tensor:
    """Each element rounded up. Its gradient is zero."""
    return _rounded(as_tensor(x), "ceil")


def round(x: Operand, decimals: int = 0) -> Tensor:
    """Each element rounded to `decimals` places, a half to the even side. Its gradient is zero."""
    x = as_tensor(x)
    if not is_integer(decimals):
        raise TypeError(f"round: decimals must be an integer, got {decimals!r}")
    if decimals == 0 or (decimals > 0 and x.dtype.kind != "f"):
        return _rounded(x, "rint")
    if decimals > 0:
        return _rounded(x * 10.0**decimals, "rint") / 10.0**decimals
    floats = x if x.dtype.kind == "f" else x.astype("float64")
    return (_rounded(floats / 10.0**-decimals, "rint") * 10.0**-decimals).astype(x.dtype)


def _rounded(x: Tensor, how: str) -> Tensor:
    return x.apply(elementwise.Staircase(how)) if x.dtype.kind == "f" else x.copy()


def isnan(x: Operand) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return x != x  # type: ignore[no-any-return]


def isfinite(x: Operand) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return as_float(x).abs() < math.inf


def allclose(
    a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` holds everywhere. The shapes broadcast."""
    a, b = as_tensors(a, b)
    return bool(np.allclose(a.numpy(), b.numpy(), rtol, atol, equal_nan))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere. All three broadcast."""
    a, b = as_tensors(a, b, device=condition.device if isinstance(condition, Tensor) else None)
    return a.where(condition, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair of elements. NaN propagates, and a tie splits the gradient."""
    a, b = as_tensors(a, b)
    return a.apply(arithmetic.Maximum(), b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair of elements. NaN propagates, and a tie splits the gradient."""
    a, b = as_tensors(a, b)
    return a.apply(arithmetic.Minimum(), b)

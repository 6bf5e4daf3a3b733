"""Functions that make random tensors. `minidl.manual_seed` repeats their draws."""

import numpy as np
from numpy.typing import DTypeLike

from minidl import dtypes, rng
from minidl.shapes import Sizes, as_shape, checked_count, is_integer
from minidl.tensor import Operand, Tensor, as_tensor


def rand(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of numbers drawn uniformly from 0 up to, but not including, 1."""
    dtype = _float_dtype("rand", dtype)
    steps = 2 ** (np.finfo(dtype).nmant + 1)  # as many as the dtype holds, so that none rounds to 1
    draws = rng.generator().integers(steps, size=as_shape(shape)) / steps
    return Tensor(draws, dtype, requires_grad, device)


def randn(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of numbers drawn from the standard normal distribution."""
    draws = rng.generator().standard_normal(as_shape(shape))
    return Tensor(draws, _float_dtype("randn", dtype), requires_grad, device)


def randn_like(x: Operand, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """Standard normal numbers with the shape, dtype and device of `x`."""
    x = as_tensor(x)
    dtype = _float_dtype("randn_like", x.dtype if dtype is None else dtype)
    return randn(x.shape, dtype=dtype, requires_grad=requires_grad, device=x.device)


def randint(
    low: int,
    high: Sizes | None = None,
    size: Sizes | None = None,
    dtype: DTypeLike = "int64",
    device: str | None = None,
) -> Tensor:
    """Integers of shape `size`, drawn from `low` up to, but not including, `high`.

    With one bound, they start at 0: `randint(10, (2, 3))` is `randint(0, 10, (2, 3))`.
    """
    if isinstance(high, tuple | list) and size is None:
        high, size = None, high
    start, stop = (0, low) if high is None else (low, high)
    if not (is_integer(start) and is_integer(stop)):
        raise TypeError(f"randint: low and high must be integers, got {start!r} and {stop!r}")
    if start >= stop:  # type: ignore[operator]
        raise ValueError(f"randint: low must be below high, got {start} and {stop}")
    _check_fits("randint", dtype, start, stop - 1)  # type: ignore[operator]
    shape = () if size is None else as_shape((size,))
    return Tensor(rng.generator().integers(start, stop, shape), dtype, device=device)


def randperm(n: int, dtype: DTypeLike = "int64", device: str | None = None) -> Tensor:
    """The numbers from 0 to `n - 1` in a random order, `(n,)`."""
    _check_fits("randperm", dtype, 0, checked_count("randperm", "n", n) - 1)
    return Tensor(rng.generator().permutation(n), dtype, device=device)


def _check_fits(op: str, dtype: DTypeLike, low: int, high: int) -> None:
    ends = np.array([low, max(low, high)])
    if (ends.astype(dtypes.checked(dtype)) != ends).any():
        raise ValueError(f"{op}: dtype {np.dtype(dtype)} cannot hold {low} to {high}")


def _float_dtype(op: str, dtype: DTypeLike | None) -> dtypes.DType:
    checked = dtypes.checked(dtypes.FLOAT32 if dtype is None else dtype)
    if checked.kind != "f":
        raise TypeError(f"{op}: draws floats, but got dtype {checked}")
    return checked

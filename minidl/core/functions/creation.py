"""Functions that make tensors, random ones too. They follow NumPy, but default to float32."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.core import Operand, Tensor, as_tensor, backend_for, dtypes, rng
from minidl.core.shapes import Sizes, as_shape, checked_count, is_integer


def tensor(
    data: Operand,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor with a copy of `data`. Arrays keep their dtype; Python floats become float32."""
    return Tensor(data, dtype, requires_grad, device)


def from_dlpack(array: Any) -> Tensor:
    """A Tensor that shares the memory of another library's array, on the CPU or a CUDA GPU."""
    if isinstance(array, Tensor):  # this way the tape knows that the memory is shared
        return array.detach()
    if not hasattr(array, "__dlpack_device__"):
        got = type(array).__name__
        raise TypeError(f"from_dlpack: expected an array with __dlpack__, got {got}")
    is_on_cuda = array.__dlpack_device__()[0] == 2  # DLPack's number for CUDA
    shared = backend_for("cuda" if is_on_cuda else "cpu").xp.from_dlpack(array)
    dtypes.checked(shared.dtype)
    return Tensor.wrap(shared)


def full(
    shape: Sizes,
    fill_value: float,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of `shape`, filled with `fill_value`."""
    dtype, fill_value = dtypes.checked(_or_float32(dtype)), dtypes.plain_number(fill_value)
    filled = Tensor.wrap(backend_for(device).xp.full(as_shape((shape,)), fill_value, dtype))
    filled.requires_grad = requires_grad
    return filled


def zeros(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of zeros: `zeros(2, 3)` or `zeros((2, 3))`."""
    return full(as_shape(shape), 0, dtype, requires_grad, device)


def ones(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of ones: `ones(2, 3)` or `ones((2, 3))`."""
    return full(as_shape(shape), 1, dtype, requires_grad, device)


def full_like(
    x: Operand, fill_value: float, dtype: DTypeLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A Tensor with the shape, dtype and device of `x`, filled with `fill_value`."""
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, requires_grad, x.device)


def zeros_like(x: Operand, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return full_like(x, 0, dtype, requires_grad)


def ones_like(x: Operand, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype, requires_grad)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A matrix `(N, M)`, by default square, with ones `k` places above the diagonal."""
    shape = checked_count("eye", "N", N), checked_count("eye", "M", N if M is None else M)
    return Tensor(np.eye(*shape, k, bool), _or_float32(dtype), requires_grad, device)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced numbers `(num,)` from `start` to `stop`, which `endpoint` includes."""
    dtype, num = dtypes.checked(_or_float32(dtype)), checked_count("linspace", "num", num)
    numbers = np.linspace(start, stop, num, endpoint, dtype=dtype)
    return Tensor(numbers, dtype, requires_grad, device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced numbers `(count,)`, as from `range`. For indices, pass `dtype="int64"`."""
    if step == 0:
        raise ValueError("arange: the step must not be zero")
    return Tensor(np.arange(start, stop, step), _or_float32(dtype), requires_grad, device)


def _or_float32(dtype: DTypeLike | None) -> DTypeLike:
    return dtypes.FLOAT32 if dtype is None else dtype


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
    checked = dtypes.checked(_or_float32(dtype))
    if checked.kind != "f":
        raise TypeError(f"{op}: draws floats, but got dtype {checked}")
    return checked

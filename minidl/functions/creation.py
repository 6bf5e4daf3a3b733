"""Functions that make tensors. They follow NumPy, but default to float32."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl import dtypes, rng
from minidl.backend import backend_for
from minidl.shapes import Sizes, as_shape
from minidl.tensor import Operand, Tensor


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
        raise TypeError(
            f"from_dlpack: expected an array with __dlpack__, got {type(array).__name__}"
        )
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
    dtype = dtypes.checked(_or_float32(dtype))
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


def zeros_like(x: Tensor) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return zeros(x.shape, dtype=x.dtype, device=x.device)


def ones(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of ones: `ones(2, 3)` or `ones((2, 3))`."""
    return full(as_shape(shape), 1, dtype, requires_grad, device)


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


def _float_dtype(op: str, dtype: DTypeLike | None) -> dtypes.DType:
    checked = dtypes.checked(_or_float32(dtype))
    if checked.kind != "f":
        raise TypeError(f"{op}: draws floats, but got dtype {checked}")
    return checked

"""Which dtype a value gets. The aim: float64 never appears by accident."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidl.core.backends import backend_for, is_device_array
from minidl.core.checks import is_tensor
from minidl.core.kernels import Array

if TYPE_CHECKING:
    from minidl.core.engine import Op
    from minidl.core.tensor import Operand, Tensor


DType: TypeAlias = np.dtype[Any]
FLOAT32: DType = np.dtype(np.float32)


def checked(dtype: DTypeLike) -> DType:
    """`dtype` in native byte order, if a Tensor can hold it."""
    resolved = np.dtype(dtype)
    if resolved.kind not in "biuf" or resolved.itemsize > 8:
        raise TypeError(
            f"a Tensor holds bools, integers or floats of up to 64 bits, got dtype {resolved}"
        )
    return resolved.newbyteorder("=") if not resolved.isnative else resolved


def new_array(data: Any, dtype: DTypeLike | None, device: str | None) -> Array:
    """A copy of `data` on `device`. Arrays keep their dtype, and Python floats become float32."""
    backend = backend_for(device)
    if is_device_array(data):
        data = backend_for("cuda").asarray(data)  # it may be another library's
        if backend.device == "cuda":
            return data.astype(checked(data.dtype if dtype is None else dtype), order="C")
        data = backend_for("cuda").to_host(data)
    array = np.asarray(data)
    natural = checked(array.dtype)
    if natural == np.float64 and not hasattr(data, "dtype"):
        natural = FLOAT32
    return backend.asarray(array.astype(natural if dtype is None else checked(dtype), order="C"))


def is_float_array(value: Any) -> bool:
    """Whether `value` is a Tensor or an array that holds floats."""
    return getattr(getattr(value, "dtype", None), "kind", None) == "f"


# Type promotion: the one dtype in which several operands are combined


def combine(op: Op, a: Operand, b: Operand, force_float: bool = False) -> Tensor:
    """Apply `op` to two operands in their common dtype."""
    a, b = unify(a, b, force_float=force_float)
    return a.apply(op, b)


def unify(*operands: Operand, force_float: bool = False) -> list[Tensor]:
    """Numbers, plain arrays and at least one Tensor, as Tensors of their common dtype."""
    tensors = [x for x in operands if is_tensor(x)]
    others = [x for x in operands if not is_tensor(x)]
    dtype = common([x.dtype for x in tensors], others, force_float)
    like = tensors[0]
    return [x.astype(dtype) if is_tensor(x) else constant_like(like, x, dtype) for x in operands]


def constant_like(tensor: Tensor, value: Any, dtype: DType) -> Tensor:
    """A number or a plain array as a Tensor of `dtype`, on the device of `tensor`."""
    if isinstance(value, int | float):
        return tensor.wrap(tensor.backend.scalar(plain_number(value), dtype))
    return tensor.wrap(new_array(value, dtype, tensor.device))


def plain_number(value: Any) -> Any:
    """CuPy refuses a subclass of int or float, such as an IntEnum. Other values pass unchanged."""
    if isinstance(value, float):
        return float(value)
    return int(value) if isinstance(value, int) else value


def common(tensor_dtypes: Sequence[DType], others: Sequence[Any], force_float: bool) -> DType:
    """The dtype in which Tensors and `others`, which are numbers or plain arrays, are combined."""
    floats = [dtype for dtype in tensor_dtypes if dtype.kind == "f"]
    if floats:
        return max(floats, key=lambda dtype: dtype.itemsize)
    # As in NumPy, a Python integer takes the other operand's dtype, if it fits into it.
    others = [int(x) if isinstance(x, int) and not isinstance(x, bool) else x for x in others]
    types = [value if type(value) is int else _dtype_of(value) for value in others]
    dtype: DType = np.result_type(*tensor_dtypes, *types)
    if force_float or dtype.kind == "f":
        return FLOAT32
    integers = [value for value in others if type(value) is int]
    for candidate in (dtype, np.promote_types(dtype, np.int64)):
        if candidate.kind != "f" and all(_fits(value, candidate) for value in integers):
            return checked(candidate)
    return FLOAT32


def _fits(value: int, dtype: DType) -> bool:
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _dtype_of(value: Any) -> DType:
    return checked(value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype)

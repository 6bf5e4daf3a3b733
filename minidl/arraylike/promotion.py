"""Type promotion: the one dtype in which several operands are combined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.dtypes import FLOAT32, DType, checked, new_array
from minidl.tape.validation import is_tensor

if TYPE_CHECKING:
    from minidl.tape import Op
    from minidl.tensor import Operand, Tensor


def combine(op: Op, a: Operand, b: Operand, force_float: bool = False) -> Tensor:
    """Apply `op` to two operands in their common dtype."""
    a, b = unify(a, b, force_float=force_float)
    return a.apply(op, b)


def unify(*operands: Operand, force_float: bool = False) -> list[Tensor]:
    """Numbers, plain arrays and at least one Tensor, as Tensors of their common dtype."""
    tensors = [x for x in operands if is_tensor(x)]
    others = [x for x in operands if not is_tensor(x)]
    dtype = common([x.dtype for x in tensors], others, force_float)
    return [
        x.astype(dtype) if is_tensor(x) else constant_like(tensors[0], x, dtype) for x in operands
    ]


def constant_like(tensor: Tensor, value: Any, dtype: DType) -> Tensor:
    """A number or a plain array as a Tensor of `dtype`, on the device of `tensor`."""
    if isinstance(value, int | float):
        return tensor.wrap(tensor.backend.scalar(value, dtype))
    return tensor.wrap(new_array(value, dtype, tensor.device))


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

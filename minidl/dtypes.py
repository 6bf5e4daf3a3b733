"""Which dtype a value gets. The aim: float64 never appears by accident."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidl.backend import Array, backend_for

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


def is_device_array(value: Any) -> bool:
    """Whether `value` is an array on the GPU."""
    return hasattr(value, "__cuda_array_interface__")


def is_float_array(value: Any) -> bool:
    """Whether `value` is a Tensor or an array that holds floats."""
    return getattr(getattr(value, "dtype", None), "kind", None) == "f"

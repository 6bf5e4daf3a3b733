# mypy: disable-error-code="misc"
"""How a Tensor turns into a number, a text, a NumPy array, a copy or a pickle."""

from __future__ import annotations

import operator
import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minidl.dtypes import is_float_array
from minidl.tape import grad_mode
from minidl.tape.validation import is_tensor

if TYPE_CHECKING:
    from minidl.tensor import Operand, Tensor


class Protocols:
    """The part of Tensor that Python and NumPy call. All of it leaves the tape."""

    __array_priority__ = 1000  # so that `ndarray * Tensor` comes to us and lands on the tape

    def numpy(self: Tensor) -> NDArray[Any]:
        """A copy as a NumPy array."""
        return np.array(self.backend.to_host(self.data), order="C")

    def item(self: Tensor) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"only a tensor with one element can be used as a number, got shape {self.shape}"
            )
        return self.data.item()

    def tolist(self: Tensor) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def __contains__(self: Tensor, value: Operand) -> bool:
        return bool((self == value).any())

    def __bool__(self: Tensor) -> bool:
        return bool(self.item())

    def __int__(self: Tensor) -> int:
        return int(self.item())

    def __float__(self: Tensor) -> float:
        return float(self.item())

    def __index__(self: Tensor) -> int:
        return operator.index(self.item() if self.ndim == 0 else self._data)

    def __format__(self: Tensor, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self: Tensor) -> str:
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype not in (np.float32, np.int64, np.bool_):
            parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self._requires_grad:
            parts.append(f"op={self.record.name}" if self.record else "requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __array__(
        self: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]:
        host = self.backend.to_host(self.data).view()
        host.flags.writeable = False  # a write through NumPy would escape the tape's checks
        return np.array(host, dtype, copy=copy)

    def __array_wrap__(
        self: Tensor, array: NDArray[Any], context: Any = None, return_scalar: bool = False
    ) -> Any:
        """NumPy hands over what a ufunc, such as `np.exp`, has made of this tensor."""
        name, arguments = (context[0].__name__, context[1]) if context else ("ufunc", [self])
        _warn_of_lost_gradient(name, arguments, array)
        return array[()] if return_scalar else array

    def __array_function__(
        self: Tensor, function: Callable[..., Any], _: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """NumPy's other functions, such as `np.mean`, see plain arrays."""
        if function in (np.shape, np.ndim, np.size) and args:  # no need to fetch from a GPU
            return function(self._data, *args[1:], **kwargs)
        seen: list[Tensor] = []
        result = function(*_plain(args, seen), **{k: _plain(x, seen) for k, x in kwargs.items()})
        if not function.__name__.endswith("_like"):  # which reads only the shape
            _warn_of_lost_gradient(function.__name__, seen, result)
        return result

    def __dlpack__(self: Tensor, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self: Tensor) -> Any:
        return self._data.__dlpack_device__()

    def __getstate__(self: Tensor) -> dict[str, Any]:
        """A deep copy or a pickle is a leaf with the array and the gradient, and has no hooks."""
        off_the_tape: dict[str, Any] = {"record": None, "_position": 0, "_hooks": {}}
        return vars(self) | off_the_tape | {"_requires_grad": self.node is self}

    def __copy__(self: Tensor) -> Tensor:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _plain(value: Any, seen: list[Tensor]) -> Any:
    """`value`, with each Tensor in it as a NumPy array. The Tensors are added to `seen`."""
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(_plain(x, seen) for x in value)
    if is_tensor(value):
        seen.append(value)
        return np.asarray(value)
    return value


def _warn_of_lost_gradient(name: str, arguments: Any, result: Any) -> None:
    needs_grad = any(is_tensor(x) and x.requires_grad for x in arguments)
    results = result if isinstance(result, list | tuple) else [result]
    if needs_grad and grad_mode.state.is_enabled and any(map(is_float_array, results)):
        warnings.warn(
            f"numpy.{name} of a Tensor that requires a gradient gives a plain array, through which "
            "no gradient flows. Use the Tensor's own methods, or x.detach() to leave the tape",
            stacklevel=3,
        )

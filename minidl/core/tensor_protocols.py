# mypy: disable-error-code="misc"
"""The half of Tensor that makes it behave like an array: indexing, writing in place, converting.

None of it is needed to follow the gradients.
"""

from __future__ import annotations

import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minidl._support.containers import map_leaves
from minidl.core import dtypes, observers
from minidl.core.backends import is_device_array
from minidl.core.checks import check_devices, is_tensor
from minidl.core.dtypes import is_float_array
from minidl.core.engine import grad_mode
from minidl.core.kernels import Array
from minidl.core.ops.movement import Index

if TYPE_CHECKING:
    from minidl.core.tensor import Operand, Tensor


class TensorProtocols:
    """The methods of Tensor that Python and NumPy call."""

    _data: Array

    # Reading parts with NumPy's keys: integers, slices, None, `...`, arrays and masks

    def __getitem__(self: Tensor, key: Any) -> Tensor:
        return self.apply(Index(self._key(key)))

    def __len__(self: Tensor) -> int:
        return len(self._data)

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def _key(self: Tensor, key: Any) -> tuple[Any, ...]:
        """`key` as a tuple, in which each list or array is a private copy on our device."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            part = part.data if is_tensor(part) else part
            if is_device_array(part):
                part = dtypes.new_array(part, None, self.device)
            elif isinstance(part, list | tuple | range | np.ndarray):
                indices = dtypes.new_array(part, None, "cpu")
                is_typed = indices.size or indices.dtype == bool  # NumPy takes [] for floats
                part = self.backend.asarray(indices if is_typed else indices.astype(int))
            parts.append(part)
        return tuple(parts)

    # Writing in place, by rules that keep the gradients right

    def __setitem__(self: Tensor, key: Any, value: Operand) -> None:
        value = self._operand(value)
        if grad_mode.is_enabled and (self._requires_grad or value._requires_grad):
            raise RuntimeError(
                "x[...] = value cannot go on the tape. Use minidl.where or minidl.concatenate to "
                "keep the gradient, or write under minidl.no_grad()"
            )
        check_devices("x[...] = value", [self, value])
        self.backend.assign(self.data, self._key(key), value._data)
        self.note_write()

    def __iadd__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.add, other)

    def __isub__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.sub, other)

    def __imul__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.mul, other)

    def __itruediv__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.truediv, other)

    def __ifloordiv__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.floordiv, other)

    def __imod__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.mod, other)

    def __ipow__(self: Tensor, other: Operand) -> Tensor:
        return self._update(operator.pow, other)

    def _update(
        self: Tensor, operation: Callable[[Tensor, Operand], Tensor], other: Operand
    ) -> Tensor:
        if grad_mode.is_enabled and self.node is self:
            raise RuntimeError(
                "a leaf that requires a gradient can be changed in place only under "
                "minidl.no_grad(). To keep the gradient, write x = x + y"
            )
        result = operation(self, other)
        if self.record or result.requires_grad:  # the tape needs both the old and the new value
            return result
        if result.shape != self.shape:
            raise ValueError(f"an in-place update cannot turn shape {self.shape} to {result.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"an in-place update cannot store {result.dtype} in {self.dtype}. Write x = x + y"
            )
        observers.access(self, result)
        self._data[...] = result._data
        self.note_write()
        return self

    # Turning into a number, a text, a NumPy array, a copy or a pickle. All of it leaves the tape.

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

        def plain(value: Any) -> Any:
            if isinstance(value, deque):
                return map_leaves(plain, list(value))
            if is_tensor(value):
                seen.append(value)
                return np.asarray(value)
            return value

        result = function(*map_leaves(plain, args), **map_leaves(plain, kwargs))
        if not function.__name__.endswith("_like"):  # which reads only the shape
            _warn_of_lost_gradient(function.__name__, seen, result)
        return result

    def __cupy_get_ndarray__(self: Tensor) -> Array:
        """CuPy's in-place operators ignore `__array_priority__`, as in `p.data -= p.grad`."""
        return self.data

    def __dlpack__(self: Tensor, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self: Tensor) -> Any:
        return self._data.__dlpack_device__()

    def __getstate__(self: Tensor) -> dict[str, Any]:
        """A deep copy or a pickle is a leaf with the array and the gradient, and has no hooks."""
        observers.access(self)
        off_the_tape: dict[str, Any] = {"record": None, "_position": 0, "_hooks": {}}
        return vars(self) | off_the_tape | {"_requires_grad": self.node is self}

    def __copy__(self: Tensor) -> Tensor:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate


def _warn_of_lost_gradient(name: str, arguments: Any, result: Any) -> None:
    needs_grad = any(is_tensor(x) and x.requires_grad for x in arguments)
    results = result if isinstance(result, list | tuple) else [result]
    if needs_grad and grad_mode.is_enabled and any(map(is_float_array, results)):
        warnings.warn(
            f"numpy.{name} of a Tensor that requires a gradient gives a plain array, through which "
            "no gradient flows. Use the Tensor's own methods, or x.detach() to leave the tape",
            stacklevel=3,
        )

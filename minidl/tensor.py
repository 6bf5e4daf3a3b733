"""Tensor: an array, its gradient and its place on the tape."""

from __future__ import annotations

import copy
import math
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias, Union

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike, NDArray

from minidl import dtypes, tape
from minidl.backend import Array, Backend, backend_for, backend_of, device_of
from minidl.ops import arithmetic, elementwise, movement, reduction
from minidl.tape import Node, Op, Record
from minidl.window import Shape

Operand: TypeAlias = Union["Tensor", ArrayLike]
Axes: TypeAlias = int | Sequence[int] | None

_array_of, _needs_grad = operator.attrgetter("_data"), operator.attrgetter("_requires_grad")
_grad_lock = threading.Lock()  # two threads may add to one leaf's gradient


class Tensor:
    """An array that remembers how it was computed. It behaves like a NumPy array.

    >>> x = minidl.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    tensor([2., 4.])
    """

    __array_priority__ = 1000  # so that `ndarray * Tensor` comes to us and lands on the tape

    _data: Array
    _requires_grad = False
    record: Record | None = None  # how this tensor was made, if a gradient can flow through it
    grad: Tensor | None = None
    # Bounds on a GPU tensor's integers, known from the host, so that checking labels need not wait.
    known_range: tuple[int, int] | None = None

    def __init__(
        self,
        data: Operand,
        dtype: DTypeLike | None = None,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> None:
        source = data.data if isinstance(data, Tensor) else data
        self._data = dtypes.new_array(source, dtype, device)
        self.requires_grad = requires_grad
        self._remember_range(source)

    @staticmethod
    def wrap(array: Array, record: Record | None = None) -> Tensor:
        """A Tensor around a backend's array, without a copy or any check."""
        tensor = object.__new__(Tensor)
        tensor._data, tensor.record, tensor._requires_grad = array, record, record is not None
        return tensor

    # The tape

    def apply(self, op: Op, *others: Operand) -> Tensor:
        """Run `op` on this tensor and `others`, and put it on the tape."""
        if not isinstance(op, Op):
            raise TypeError(f"apply: expected an instance of Op, such as Square(), got {op!r}")
        inputs = [self]
        for other in others:
            inputs.append(other if isinstance(other, Tensor) else unify(self, other)[1])
        if hasattr(op, "backend"):  # an earlier record may still need what forward left on it
            op = copy.copy(op)
        op.backend = backend_of(self._data)
        result = Tensor.wrap(_run_forward(op, inputs))

        state = tape.state
        if state.recording and result._data.dtype.kind == "f" and any(map(_needs_grad, inputs)):
            result._requires_grad = True
            result.record = Record(op, inputs, result)
        if state.observers:
            record = result.record or Record(op, inputs, result)
            for observer in state.observers:
                observer.on_forward(record, inputs, result)
        return result

    def backward(self, gradient: Operand | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient with respect to each leaf to that leaf's `.grad`.

        `gradient` has this tensor's shape, and may be left out if that holds one element.
        """
        grads = self.seed_backward(gradient)
        for _ in tape.replay(grads, retain_graph=retain_graph):
            pass
        accumulate(grads)

    def seed_backward(self, gradient: Operand | None) -> dict[Node, Tensor]:
        """Where a backward pass starts: this tensor's node, with its checked gradient."""
        if self.node is None:
            raise RuntimeError(
                "backward: this tensor is not on the tape. Compute it outside no_grad, "
                "from a tensor with requires_grad=True"
            )
        if gradient is None:
            if self.size != 1:
                raise RuntimeError(
                    f"backward: a tensor of shape {self.shape} is not a scalar. "
                    "Pass a gradient of that shape, or reduce it first with .sum() or .mean()"
                )
            return {self.node: Tensor.wrap(self.backend.xp.ones(self.shape, self.dtype))}
        gradient = unify(self.detach(), gradient)[1].astype(self.dtype)
        check_devices("backward", [self, gradient])
        if gradient.shape != self.shape:
            raise ValueError(
                f"backward: the gradient has shape {gradient.shape}, the tensor {self.shape}"
            )
        return {self.node: gradient}

    @property
    def node(self) -> Node | None:
        """Where this tensor's gradient goes: to its record, to itself as a leaf, or nowhere."""
        return self.record or (self if self._requires_grad else None)

    @property
    def requires_grad(self) -> bool:
        """Whether a gradient flows to or through this tensor."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype.kind != "f":
            raise TypeError(
                f"only float tensors can require a gradient, got {self.dtype}. "
                'Write 1.0 for 1, or convert with astype("float32")'
            )
        if not wanted and self.record is not None:
            raise RuntimeError("a recorded result always requires a gradient. Use .detach()")
        self._requires_grad = bool(wanted)

    def detach(self) -> Tensor:
        """The same memory, off the tape."""
        return Tensor.wrap(self._data)

    # The array

    @property
    def data(self) -> Array:
        """The backend's array. Assigning to `.data` is checked; writing into the array is not."""
        return self._data

    @data.setter
    def data(self, value: Operand) -> None:
        if value is not self._data:  # `x.data -= step` hands the same array back
            # An array of floats brings its dtype. Nothing else may turn floats into integers.
            dtype = None if self.dtype.kind != "f" or dtypes.is_float_array(value) else self.dtype
            self._data = Tensor(value, dtype, device=self.device)._data
        self.note_write()

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        shape: Shape = self._data.shape
        return shape

    @property
    def dtype(self) -> dtypes.DType:
        """The NumPy dtype of the elements."""
        dtype: dtypes.DType = self._data.dtype
        return dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._data.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._data.shape)

    @property
    def device(self) -> str:
        """Where the array lives: "cpu" or "cuda"."""
        return device_of(self._data)

    @property
    def backend(self) -> Backend:
        """The backend that would now run an op on this tensor."""
        return backend_of(self._data)

    def numpy(self) -> NDArray[Any]:
        """A copy as a NumPy array."""
        return np.array(self.backend.to_host(self._data), order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"only a tensor with one element can be used as a number, got shape {self.shape}"
            )
        return self._data.item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def astype(self, dtype: DTypeLike) -> Tensor:
        """This tensor in `dtype`: itself if it already has it, otherwise a copy."""
        return self if self.dtype == dtype else self.apply(elementwise.Cast(dtypes.checked(dtype)))

    def copy(self) -> Tensor:
        """A copy in memory of its own. Gradients flow through it."""
        return self.apply(elementwise.Cast(self.dtype))

    def to(self, device: str) -> Tensor:
        """This tensor on "cpu" or "cuda": itself if it is already there, otherwise a copy."""
        if backend_for(device).device == self.device:
            return self
        moved = self.apply(elementwise.Move(device))
        moved._remember_range(self._data)
        return moved

    def _remember_range(self, source: Any) -> None:
        if self.device == "cuda" and self.dtype.kind in "iu" and not dtypes.is_device_array(source):
            values = np.asarray(source).astype(self.dtype, copy=False)
            self.known_range = (int(values.min()), int(values.max())) if values.size else None

    # Arithmetic

    def __add__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Add(), self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Add(), other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Subtract(), self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Subtract(), other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Multiply(), self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Multiply(), other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Divide(), self, other, force_float=True)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Divide(), other, self, force_float=True)

    def __floordiv__(self, other: Operand) -> Tensor:
        return combine(arithmetic.FloorDivide(), self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return combine(arithmetic.FloorDivide(), other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Remainder(), self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Remainder(), other, self)

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, int | float) and self.dtype.kind == "f":
            return self.apply(elementwise.FixedPower(float(exponent)))
        return combine(arithmetic.Power(), self, exponent)

    def __rpow__(self, base: Operand) -> Tensor:
        return combine(arithmetic.Power(), base, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return _matmul(*unify(self, other))

    def __rmatmul__(self, other: Operand) -> Tensor:
        return _matmul(*unify(other, self))

    def __neg__(self) -> Tensor:
        return self.apply(elementwise.Negate())

    def __pos__(self) -> Tensor:
        return self

    def abs(self) -> Tensor:
        """The absolute value of each element. Its slope at zero is zero."""
        return self.apply(elementwise.Abs())

    __abs__ = abs

    def exp(self) -> Tensor:
        """The exponential of each element."""
        return as_float(self).apply(elementwise.Exp())

    def log(self) -> Tensor:
        """The natural logarithm of each element."""
        return as_float(self).apply(elementwise.Log())

    def sqrt(self) -> Tensor:
        """The square root of each element."""
        return as_float(self).apply(elementwise.Sqrt())

    def sin(self) -> Tensor:
        """The sine of each element."""
        return as_float(self).apply(elementwise.Sin())

    def cos(self) -> Tensor:
        """The cosine of each element."""
        return as_float(self).apply(elementwise.Cos())

    def tanh(self) -> Tensor:
        """The hyperbolic tangent of each element."""
        return as_float(self).apply(elementwise.Tanh())

    def where(self, condition: Operand, other: Operand) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere. All three broadcast."""
        if not isinstance(condition, Tensor):
            condition = Tensor(condition, device=self.device)
        a, b = unify(self, other)
        return a.apply(arithmetic.Where(), b, condition.astype(bool))

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Each element limited to the range from `min` to `max`. None means no limit."""
        raised = self if min is None else self.where(~(self < min), min)  # this way NaN stays
        return raised if max is None else raised.where(~(raised > max), max)

    # Comparisons and logic

    def __eq__(self, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return combine(arithmetic.Logic("equal"), self, other)

    def __ne__(self, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return combine(arithmetic.Logic("not_equal"), self, other)

    __hash__ = object.__hash__  # defining == would otherwise take it away

    def __lt__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("less"), self, other)

    def __le__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("less_equal"), self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("greater"), self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("greater_equal"), self, other)

    def __and__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("bitwise_and"), self, other)

    def __or__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("bitwise_or"), self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return combine(arithmetic.Logic("bitwise_xor"), self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Tensor:
        return self.apply(arithmetic.Logic("invert"))

    # Reductions. `axis` is one axis, several, or None for all.

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along `axis`."""
        axes = self._axes(axis)
        return self._reduce(reduction.Sum(axes), axes, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along `axis`."""
        if self.dtype == np.float16:  # whose sums overflow at 65,504
            return self.astype(np.float32).mean(axis, keepdims).astype(np.float16)
        return self.sum(axis, keepdims) / self._count(axis)

    def var(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The variance along `axis`. As in NumPy, it divides by `count - ddof`."""
        if self.dtype == np.float16:
            return self.astype(np.float32).var(axis, keepdims, ddof).astype(np.float16)
        deviation = self - self.mean(axis, keepdims=True)
        return (deviation * deviation).sum(axis, keepdims) / (self._count(axis) - ddof)

    def std(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The standard deviation along `axis`."""
        return self.var(axis, keepdims, ddof).sqrt()

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The maximum along `axis`. Among equals, the first takes the gradient."""
        axes = self._axes(axis)
        return self._reduce(reduction.Extreme("max", axes), axes, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The minimum along `axis`. Among equals, the first takes the gradient."""
        axes = self._axes(axis)
        return self._reduce(reduction.Extreme("min", axes), axes, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The position of the first maximum along one axis, or in the flattened tensor."""
        return self._position_of("max", axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The position of the first minimum along one axis, or in the flattened tensor."""
        return self._position_of("min", axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether any element along `axis` is not zero."""
        return self.astype(bool).sum(axis, keepdims) > 0

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether no element along `axis` is zero."""
        return ~(~self.astype(bool)).any(axis, keepdims)

    def _axes(self, axis: Axes) -> Shape:
        if axis is None:
            return tuple(range(self.ndim))
        if type(axis) is int:
            return (normalize_axis_index(axis, self.ndim),)
        return tuple(sorted(normalize_axis_tuple(axis, self.ndim)))

    def _count(self, axis: Axes) -> int:
        return math.prod(self.shape[index] for index in self._axes(axis))

    def _reduce(self, op: Op, axes: Shape, keepdims: bool) -> Tensor:
        result = self.apply(op)
        return result.reshape(reduction.kept_shape(self.shape, axes)) if keepdims else result

    def _position_of(self, kind: str, axis: int | None, keepdims: bool) -> Tensor:
        if axis is None:
            position = self.flatten().apply(reduction.ArgExtreme(kind, 0))
            return position.reshape([1] * self.ndim) if keepdims else position
        axis = normalize_axis_index(axis, self.ndim)
        return self._reduce(reduction.ArgExtreme(kind, axis), (axis,), keepdims)

    # Shapes. As in NumPy, a result is a view of the same memory wherever it can be.

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in `shape`, of which one length may be -1."""
        return self.apply(movement.Reshape(as_shape(shape)))

    def flatten(self, start_axis: int = 0) -> Tensor:
        """The axes from `start_axis` on, joined into one."""
        start = normalize_axis_index(start_axis, self.ndim or 1)
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:]))

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Without `axis`, which has length one; by default without all such axes."""
        axes = [i for i in self._axes(axis) if axis is not None or self.shape[i] == 1]
        if any(self.shape[i] != 1 for i in axes):
            raise ValueError(f"squeeze: axis {axis} of shape {self.shape} does not have length 1")
        return self.reshape([size for i, size in enumerate(self.shape) if i not in axes])

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """The axes in the given order; by default reversed."""
        order = as_shape(axes) or tuple(reversed(range(self.ndim)))
        if len(order) != self.ndim:
            raise ValueError(
                f"transpose: shape {self.shape} needs an order of all {self.ndim} axes, "
                f"got {order}. To exchange two axes, use swapaxes"
            )
        return self.apply(movement.Transpose(normalize_axis_tuple(order, self.ndim)))

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return self.apply(movement.Transpose(tuple(range(self.ndim))[::-1]))

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """With two axes exchanged."""
        order = list(range(self.ndim))
        i, j = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        order[i], order[j] = j, i
        return self.transpose(order)

    def broadcast_to(self, *shape: int | Sequence[int]) -> Tensor:
        """A view that repeats the elements to fill `shape`."""
        return self.apply(movement.BroadcastTo(as_shape(shape)))

    def __getitem__(self, key: Any) -> Tensor:
        return self.apply(movement.Index(self._key(key)))

    def _key(self, key: Any) -> tuple[Any, ...]:
        """`key` as a tuple, in which each list or array is a private copy on our device."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, Tensor | list | tuple | range | np.ndarray | type(self._data)):
                on_gpu = dtypes.is_device_array(part.data if isinstance(part, Tensor) else part)
                indices = Tensor(part, device=self.device if on_gpu else "cpu")._data
                part = indices if indices.size or indices.dtype == bool else indices.astype(int)
                part = part if on_gpu else self.backend.table(part)  # checked without a wait
            parts.append(part)
        return tuple(parts)

    # In-place changes

    def __setitem__(self, key: Any, value: Operand) -> None:
        value = value if isinstance(value, Tensor) else unify(self, value)[1]
        if tape.state.recording and (self._requires_grad or value._requires_grad):
            raise RuntimeError(
                "x[...] = value cannot go on the tape. Use minidl.where or minidl.concatenate to "
                "keep the gradient, or write under minidl.no_grad()"
            )
        check_devices("x[...] = value", [self, value])
        self.backend.assign(self._data, self._key(key), value._data)
        self.note_write()

    def __iadd__(self, other: Operand) -> Tensor:
        return self._update(operator.add, other)

    def __isub__(self, other: Operand) -> Tensor:
        return self._update(operator.sub, other)

    def __imul__(self, other: Operand) -> Tensor:
        return self._update(operator.mul, other)

    def __itruediv__(self, other: Operand) -> Tensor:
        return self._update(operator.truediv, other)

    def __ifloordiv__(self, other: Operand) -> Tensor:
        return self._update(operator.floordiv, other)

    def __imod__(self, other: Operand) -> Tensor:
        return self._update(operator.mod, other)

    def __ipow__(self, other: Operand) -> Tensor:
        return self._update(operator.pow, other)

    def _update(self, operation: Callable[[Tensor, Operand], Tensor], other: Operand) -> Tensor:
        if tape.state.recording and self.node is self:
            raise RuntimeError(
                "a leaf that requires a gradient can be changed in place only under "
                "minidl.no_grad(). To keep the gradient, write x = x + y"
            )
        result = operation(self, other)
        if self.record or result.record:  # the tape needs both the old and the new value
            return result
        if result.shape != self.shape:
            raise ValueError(f"an in-place update cannot turn shape {self.shape} to {result.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"an in-place update cannot store {result.dtype} in {self.dtype}. Write x = x + y"
            )
        self._data[...] = result._data
        self.note_write()
        return self

    def adopt(self, array: Array) -> None:
        """Hold `array` from now on, without a copy. It may be of another dtype or device."""
        if array is not self._data:
            self._data = array
            self.note_write()

    def note_write(self) -> None:
        """Call this after writing into `.data`, so that a pending backward pass notices."""
        self.known_range = None
        tape.note_write(self)

    @staticmethod
    def overwritten(op_name: str) -> Tensor:
        """What the tape hands to an op's backward for a saved value that has since changed."""
        return _Overwritten(op_name)

    # Python's and NumPy's protocols

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(self.item() if self.ndim == 0 else self._data)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype not in (np.float32, np.int64, np.bool_):
            parts.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self._requires_grad:
            parts.append(f"op={self.record.name}" if self.record else "requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        host = self.backend.to_host(self._data).view()
        host.flags.writeable = False  # a write through NumPy would escape the tape's checks
        return np.array(host, dtype, copy=copy)

    def __array_function__(
        self, function: Callable[..., Any], _: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """NumPy's functions, such as `np.mean`, see plain arrays, and so leave the tape."""
        if function in (np.shape, np.ndim, np.size) and args:  # no need to fetch from a GPU
            return function(self._data, *args[1:], **kwargs)
        return function(*_plain(args), **{name: _plain(x) for name, x in kwargs.items()})

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A leaf with copies of the array and the gradient. The tape is not copied."""
        twin = object.__new__(type(self))
        off_the_tape = {"record": None, "_requires_grad": self.node is self}
        twin.__dict__ = copy.deepcopy(vars(self) | off_the_tape | {"_data": None}, memo)
        twin._data = self._data.copy()
        return twin


class _Overwritten(Tensor):
    """A stale value. That is an error only if a needed gradient reads it."""

    def __init__(self, op_name: str) -> None:
        self.op_name = op_name

    @property
    def _data(self) -> Array:
        raise RuntimeError(
            f"backward: a value that {self.op_name} saved was changed in place after the forward "
            "pass. Call backward before the update, or change a copy"
        )


def unify(*operands: Operand, force_float: bool = False) -> list[Tensor]:
    """Tensors, numbers and plain arrays as Tensors of their common dtype."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(tensors) == len(operands) and len({x.dtype for x in tensors}) == 1 and not force_float:
        return tensors
    others = [x for x in operands if not isinstance(x, Tensor)]
    dtype = dtypes.common([x.dtype for x in tensors], others, force_float)
    backend = tensors[0].backend if tensors else backend_for(None)

    def converted(operand: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand.astype(dtype)
        if isinstance(operand, int | float):
            return Tensor.wrap(backend.xp.full((), operand, dtype))
        return Tensor(operand, dtype, device=backend.device)

    return [converted(operand) for operand in operands]


def combine(op: Op, a: Operand, b: Operand, force_float: bool = False) -> Tensor:
    """Apply `op` to two operands in their common dtype."""
    if isinstance(a, Tensor) and isinstance(b, int | float) and a.dtype.kind == "f":
        return a.apply(op, Tensor.wrap(a.backend.xp.full((), b, a.dtype)))  # common, so kept short
    a, b = unify(a, b, force_float=force_float)
    return a.apply(op, b)


def as_tensor(x: Operand) -> Tensor:
    """`x` itself if it is a Tensor, otherwise a new one on the active device."""
    return x if isinstance(x, Tensor) else Tensor(x)


def as_float(x: Operand) -> Tensor:
    """`x` as a Tensor of floats: float32, unless it already holds floats."""
    x = as_tensor(x)
    return x if x.dtype.kind == "f" else x.astype(dtypes.FLOAT32)


def as_shape(arguments: tuple[Any, ...]) -> Shape:
    """The integers of a call written as either `f(2, 3)` or `f((2, 3))`."""
    is_packed = len(arguments) == 1 and hasattr(arguments[0], "__iter__")
    try:
        return tuple(map(operator.index, arguments[0] if is_packed else arguments))
    except TypeError:
        got = arguments[0] if is_packed else arguments
        raise TypeError(f"expected integers, as in f(2, 3) or f((2, 3)), got {got!r}") from None


def accumulate(grads: dict[Node, Tensor]) -> None:
    """Add what a finished backward pass left in `grads` to the leaves' `.grad`."""
    with _grad_lock:
        for leaf, grad in grads.items():
            assert isinstance(leaf, Tensor)
            # Always new memory: an op such as Add hands one gradient to several inputs.
            total = leaf.backend.copy(grad.data)
            if leaf.grad is not None:
                total += leaf.grad.data
            leaf.grad = Tensor.wrap(total)


def _plain(value: Any) -> Any:
    """`value`, with each Tensor in it as a NumPy array."""
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return np.asarray(value) if isinstance(value, Tensor) else value


def _is_operand(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | range) or hasattr(value, "dtype")


def _run_forward(op: Op, inputs: Sequence[Tensor]) -> Array:
    name = type(op).__name__
    if len(inputs) > 1:
        check_devices(name, inputs)
    try:
        result = op.forward(*map(_array_of, inputs))
    except (ValueError, IndexError) as error:
        if type(error) not in (ValueError, IndexError):
            raise
        shapes = " and ".join(str(x.shape) for x in inputs)
        raise type(error)(f"{name} of shape {shapes}: {error}") from error
    if isinstance(result, np.ndarray) or dtypes.is_device_array(result):
        return result
    if isinstance(result, np.generic | float | int):  # NumPy turns a 0-d result into a scalar
        return op.xp.asarray(result)
    raise TypeError(f"{name}.forward must return one array, got {type(result).__name__}")


def check_devices(op_name: str, tensors: Sequence[Tensor]) -> None:
    """Refuse tensors that live on different devices."""
    first = tensors[0]
    for other in tensors[1:]:
        if type(other._data) is not type(first._data) and other.device != first.device:
            raise RuntimeError(
                f"{op_name}: got tensors on both {first.device} and {other.device}. "
                f'Move one with .to("{other.device}"), or the model with model.to(...)'
            )


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` by NumPy's rules: a vector is a row on the left and a column on the right."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(
            f"matmul: cannot multiply shapes {a.shape} and {b.shape}. "
            "The left's columns must be as many as the right's rows"
        )
    if b.ndim == 1:
        return _matmul(a, b[:, None]).squeeze(-1)
    if a.ndim == 1:
        return _matmul(a[None], b).squeeze(-2)
    return a.apply(arithmetic.MatMul(), b)

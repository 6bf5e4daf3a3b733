"""Tensor: an array, its gradient and its place on the tape."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from minidl.core import checks, dtypes, engine, observers, torch_hints
from minidl.core.backends import backend_for, backend_of, device_of
from minidl.core.dtypes import combine, common, constant_like, unify
from minidl.core.engine import Node, Op, Record
from minidl.core.kernels import Array
from minidl.core.ops import arithmetic, elementwise, movement, reduction
from minidl.core.shapes import Shape, as_shape
from minidl.core.tensor_protocols import TensorProtocols
from minidl.core.torch_hints import with_hints

if TYPE_CHECKING:
    from minidl.backend.base import Backend

Operand: TypeAlias = Union["Tensor", ArrayLike]
Axes: TypeAlias = int | Sequence[int] | None


class Tensor(TensorProtocols):
    """An array that remembers how it was computed. It behaves like a NumPy array.

    >>> x = minidl.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    tensor([2., 4.])
    """

    _requires_grad = False
    record: Record | None = None  # how this tensor was made, if a gradient can flow through it
    _position = 0  # among the results of that record
    grad: Tensor | None = None
    _hooks: Mapping[int, list[observers.Hook]] = MappingProxyType({})

    def __init__(
        self,
        data: Operand,
        dtype: DTypeLike | None = None,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> None:
        data = data.data if isinstance(data, Tensor) else data
        self._data = dtypes.new_array(data, dtype, device)
        self.requires_grad = requires_grad

    @staticmethod
    def wrap(array: Array, record: Record | None = None) -> Tensor:
        """A Tensor around a backend's array, without a copy or any check."""
        tensor = object.__new__(Tensor)
        tensor._data, tensor.record, tensor._requires_grad = array, record, record is not None
        return tensor

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            return torch_hints.missing_attribute(self, Tensor, name, "x")

    # The tape

    def apply(self, op: Op, *others: Operand) -> Tensor:
        """`op(self, *others)`: run `op`, and put it on the tape. Several results are a tuple."""
        if not isinstance(op, Op):
            raise TypeError(f"apply: expected an instance of Op, such as Square(), got {op!r}")
        return engine.run(op, [self, *map(self._operand, others)])  # type: ignore[no-any-return]

    def backward(self, gradient: Operand | None = None, retain_graph: bool = False) -> None:
        """Backpropagate: add this tensor's gradient with respect to each leaf to its `.grad`.

        `gradient` has this tensor's shape, and may be left out if that holds one element.
        `retain_graph` keeps what the records saved, for another backward pass.
        """
        start = checks.seed(self, gradient)
        engine.accumulate(engine.BackwardPass(start, retain_graph=retain_graph).run())

    def retain_grad(self) -> None:
        """Let `backward` fill this tensor's `.grad`, as it does that of a leaf."""
        if self.node is not self:
            observers.add_hook(self, observers.Hook(retains=weakref.ref(self)))

    def register_hook(self, function: Callable[[Tensor], Tensor | None]) -> observers.Hook:
        """Call `function(grad)` whenever a backward pass has this tensor's whole gradient.

        It may return another gradient of the same shape. The result's `remove()` takes it off.
        """
        if not callable(function):
            raise TypeError(f"register_hook: expected a function, got {function!r}")
        return observers.add_hook(self, observers.Hook(function))

    @property
    def node(self) -> Node | None:
        """Where this tensor's gradient goes: to its record, to itself as a leaf, or nowhere."""
        if self.record is not None:
            return self.record, self._position
        return self if self._requires_grad else None

    def _record_as(self, record: Record, position: int) -> None:
        self.record, self._position, self._requires_grad = record, position, True

    def _operand(self, value: Operand) -> Tensor:
        """`value` as a Tensor that can be combined with this one."""
        if isinstance(value, Tensor):
            return value
        return constant_like(self, value, common([self.dtype], [value], force_float=False))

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
        if wanted != self._requires_grad and observers.state.active:
            observers.access(self)
        self._requires_grad = bool(wanted)

    def detach(self) -> Tensor:
        """The same memory, off the tape."""
        return Tensor.wrap(self._data)

    # The array

    @property
    def data(self) -> Array:
        """The backend's array. Assigning to `.data` is checked; writing into the array is not."""
        if observers.state.active:
            observers.access(self)
        return self._data

    @data.setter
    def data(self, value: Operand) -> None:
        if value is not self.data:  # `x.data -= step` hands the same array back
            # An array of floats brings its dtype. Nothing else may turn floats into integers.
            dtype = None if self.dtype.kind != "f" or dtypes.is_float_array(value) else self.dtype
            self._data = Tensor(value, dtype, device=self.device)._data
        self.note_write()

    def adopt(self, array: Array) -> None:
        """Hold `array` from now on, without a copy. It may be of another dtype or device."""
        if array is not self.data:
            self._data = array
            self.note_write()

    def note_write(self) -> None:
        """Call this after writing into `.data`, so that a pending backward pass notices."""
        checks.note_write(self.data)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._data.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> dtypes.DType:
        """The NumPy dtype of the elements."""
        return self._data.dtype  # type: ignore[no-any-return]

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
        return self.apply(elementwise.Move(device))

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
        """The absolute value of each element. Its derivative at zero is zero."""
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

    @with_hints
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along `axis`."""
        axes = self._axes(axis)
        return self._reduce(reduction.Sum(axes), axes, keepdims)

    @with_hints
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along `axis`."""
        if self.dtype == np.float16:  # whose sums overflow at 65,504
            return self.astype(np.float32).mean(axis, keepdims).astype(np.float16)
        return self.sum(axis, keepdims) / self._count(axis)

    @with_hints
    def var(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The variance along `axis`. As in NumPy, it divides by `count - ddof`."""
        if self.dtype == np.float16:
            return self.astype(np.float32).var(axis, keepdims, ddof).astype(np.float16)
        deviation = self - self.mean(axis, keepdims=True)
        return (deviation * deviation).sum(axis, keepdims) / (self._count(axis) - ddof)

    @with_hints
    def std(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The standard deviation along `axis`: the root of `var`. Where it is 0, so is its
        gradient.
        """
        variance = self.astype(np.float64).var(axis, keepdims, ddof)  # its squares may be huge
        varies = variance != 0  # at zero the root's derivative is infinite, and we take 0 for it
        return variance.where(varies, 1).sqrt().where(varies, 0).astype(as_float(self).dtype)

    @with_hints
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The maximum along `axis`. Among equals, the first takes the gradient."""
        axes = self._axes(axis)
        return self._reduce(reduction.Extreme("max", axes), axes, keepdims)

    @with_hints
    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The minimum along `axis`. Among equals, the first takes the gradient."""
        axes = self._axes(axis)
        return self._reduce(reduction.Extreme("min", axes), axes, keepdims)

    @with_hints
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The position of the first maximum along one axis, or in the flattened tensor."""
        return self._position_of("max", axis, keepdims)

    @with_hints
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The position of the first minimum along one axis, or in the flattened tensor."""
        return self._position_of("min", axis, keepdims)

    @with_hints
    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether any element along `axis` is not zero."""
        return self.astype(bool).sum(axis, keepdims) > 0

    @with_hints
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

    @with_hints
    def flatten(self, start_axis: int = 0) -> Tensor:
        """The axes from `start_axis` on, joined into one."""
        start = normalize_axis_index(start_axis, self.ndim or 1)
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:]))

    @with_hints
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
        if min(lengths := as_shape(shape), default=0) < 0:
            raise ValueError(f"broadcast_to: no length may be negative, got {lengths}")
        return self.apply(movement.BroadcastTo(lengths))


def as_tensor(x: Operand) -> Tensor:
    """`x` itself if it is a Tensor, otherwise a new one on the active device."""
    return x if isinstance(x, Tensor) else Tensor(x)


def as_tensors(first: Operand, *others: Operand, device: str | None = None) -> list[Tensor]:
    """The operands as Tensors of their common dtype. If none is a Tensor, they go on `device`."""
    if not any(isinstance(x, Tensor) for x in (first, *others)):
        first = Tensor(first, common([], [first, *others], force_float=False), device=device)
    return unify(first, *others)


def as_float(x: Operand) -> Tensor:
    """`x` as a Tensor of floats: float32, unless it already holds floats."""
    x = as_tensor(x)
    return x if x.dtype.kind == "f" else x.astype(dtypes.FLOAT32)


def _is_operand(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | range) or hasattr(value, "dtype")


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

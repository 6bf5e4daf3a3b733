"""From ops to kernel calls, by running the ops' own `forward` and `backward` on symbols.

The tape works as it always does, but the tensors hold symbolic arrays, and the backend only writes
down which kernels it is asked for. So no op is described here, and no gradient is derived again.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.backend.base import Backend
from minidl.backend.program import Call, Variable
from minidl.backend.vocabulary import VOCABULARY, form_of, result_dtype
from minidl.core import Kernels, Observer, Op, Record, Shape, Tensor, checks, grad_mode
from minidl.core.backends import load_backend


class Lowering(Observer):
    """Lists the `calls` of the ops that run on its `symbol`s, inside its `with` block.

    An op whose `forward` needs more than the vocabulary becomes one call of that `forward`. So does
    every op if the backend is not `is_stock`, since only the op knows which of its kernels to ask.
    """

    def __init__(self, backend: Backend, is_stock: bool = True) -> None:
        self.backend, self.is_stock = backend, is_stock
        self.calls: list[Call] = []

    def symbol(self, x: Variable, requires_grad: bool = False) -> Tensor:
        """A leaf that stands for `x`."""
        tensor = object.__new__(_Symbol)
        tensor._data, tensor._requires_grad = _SymbolicArray(x, self), requires_grad
        return tensor

    def variable(self, tensor: Tensor) -> Variable:
        """What a symbol stands for. Any other tensor is a constant."""
        return self._variable(tensor._data)

    def defer(self, op: Op, inputs: Sequence[Tensor]) -> Any:
        if not any(isinstance(x, _Symbol) for x in inputs):
            return None  # arithmetic on constants is done now, once and for all
        op = copy.copy(op)
        output = self.lower(op, list(map(self.variable, inputs)))
        results = [self.symbol(y) for y in (output if isinstance(output, tuple) else [output])]
        if grad_mode.is_enabled and any(x.requires_grad for x in inputs):
            Record(op, inputs, results).attach(inputs, results)
        return tuple(results) if isinstance(output, tuple) else results[0]

    def lower(self, op: Op, operands: Sequence[Variable]) -> Any:
        """Add the calls of `op`. Returns a Variable or a tuple of them, as its `forward` does."""
        count, op.backend = len(self.calls), _Scribe(self)  # type: ignore[assignment]
        try:
            output = op.forward(*[_SymbolicArray(x, self) for x in operands])
            results = [y.variable for y in (output if isinstance(output, tuple) else [output])]
            is_lowered = self.is_stock
        except (AttributeError, TypeError):  # so run it on zeros, to learn its results' types
            op.backend, is_lowered = load_backend("numpy"), False
            with np.errstate(all="ignore"):
                output = op.forward(*[np.zeros(x.shape, x.dtype) for x in operands])
            results = checks.arrays_of(op, output)
        op.backend = self.backend
        if not is_lowered:
            results = [Variable(y.shape, dtype=y.dtype) for y in results]
            self.calls[count:] = [Call(op, operands, results)]
        return tuple(results) if isinstance(output, tuple) else results[0]

    def emit(self, kernel: str, *arguments: Any) -> Any:
        """Add a call of `kernel`, and return its symbolic results."""
        count = [*(x is None or _is_array(x) for x in arguments), False].index(False)
        operands = [None if x is None else self._variable(x) for x in arguments[:count]]
        if not (operands and (form := form_of(kernel, operands, arguments[count:]))):
            raise TypeError(f"the vocabulary has no such call of {kernel}")
        dtype = result_dtype(kernel, operands, arguments[count:])
        outputs = [Variable(shape, dtype=dtype) for shape in form.shapes]
        call = Call(kernel, operands, outputs, arguments[count:])
        # What the forward pass has made of the weights, the backward pass need not make again.
        earlier = [] if "i" in form.operands else self.calls
        same = next((x for x in earlier if vars(replace(x, outputs=outputs)) == vars(call)), None)
        self.calls += [] if same else [call]
        results = tuple(_SymbolicArray(y, self) for y in (same or call).outputs)
        return results if len(results) > 1 else results[0]

    def _variable(self, array: Any) -> Variable:
        if isinstance(array, _SymbolicArray):
            return array.variable
        constant = self.backend.asarray(array)
        return Variable(array.shape, name="constant", dtype=array.dtype, constant=constant)


def _is_array(value: Any) -> bool:
    return isinstance(value, _SymbolicArray | np.ndarray)


class _Scribe(Kernels):
    """A backend that notes the kernels of the vocabulary. The others may be made of those."""

    def __init__(self, lowering: Lowering) -> None:
        def note(kernel: str, *arguments: Any) -> Any:
            if any(isinstance(x, _SymbolicArray) for x in arguments):
                return lowering.emit(kernel, *arguments)
            return getattr(Kernels(), kernel)(*arguments)

        vars(self).update({kernel: functools.partial(note, kernel) for kernel in VOCABULARY})


class _SymbolicArray(NDArrayOperatorsMixin):
    """Has a shape, a dtype and the arithmetic of the vocabulary. All else is an error."""

    base = None

    def __init__(self, variable: Variable, lowering: Lowering) -> None:
        self.variable, self.lowering = variable, lowering
        self.shape, self.dtype, self.size = variable.shape, variable.dtype, variable.size
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Any:
        is_same = dtype == self.dtype and not copy
        return self if is_same else self.lowering.emit("astype", self, dtype)

    def transpose(self, axes: Shape) -> Any:
        return self.lowering.emit("transpose", self, axes)

    def max(self, axis: Shape) -> Any:
        return self.lowering.emit("max", self, axis)

    def __pow__(self, exponent: Any) -> Any:
        if _is_array(exponent):
            return NotImplemented
        return self.lowering.emit("power", self, exponent)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or not all(map(_is_array, operands)):
            return NotImplemented
        return self.lowering.emit(ufunc.__name__, *operands)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function is np.concatenate:
            return self.lowering.emit("concatenate", *args[0], kwargs["axis"])
        if function is np.broadcast_to or (function is np.where and all(map(_is_array, args))):
            return self.lowering.emit(function.__name__, *args)
        return NotImplemented

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a symbolic array has no elements")


class _Symbol(Tensor):
    """A Tensor around a symbolic array."""

    @property
    def backend(self) -> Backend:
        return cast(Backend, self._data.lowering.backend)

    @property
    def device(self) -> str:
        return self.backend.device

    def detach(self) -> Tensor:
        return cast(Tensor, self._data.lowering.symbol(self._data.variable))

"""One forward pass, written down as the values that its outputs were computed from."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl import tape
from minidl.dtypes import DType
from minidl.nn import Module
from minidl.tensor import Tensor
from minidl.window import Shape


class ExportError(ValueError):
    """The model does something that an ONNX file with a free batch axis cannot repeat."""


@dataclass(eq=False)
class Value:
    """An op's result, a constant (which has an `array`), or an input of the model (neither)."""

    shape: Shape
    dtype: DType
    label: str  # what a message calls it
    op: tape.Op | None = None
    inputs: Sequence[Value] = ()
    array: NDArray[Any] | None = None
    name: str | None = None  # of an input, a parameter or a buffer
    is_overwritten: bool = False


class Trace(NamedTuple):
    """The model's inputs, then every value that an output needs, each after its own inputs."""

    batch: int
    values: list[Value]
    outputs: dict[str, Value]


def trace(model: Module, inputs: Mapping[str, Tensor]) -> tuple[Trace, dict[str, Tensor]]:
    """Run `model` on copies of `inputs`. Returns the trace and the outputs."""
    tracer = _Tracer()
    with tape.enable_grad():
        arguments = [_recorded_copy(x) for x in inputs.values()]
        for name, x in zip(inputs, arguments, strict=True):
            tracer.follow(x, Value(x.shape, x.dtype, f"the {name}", name=name))
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            tracer.follow(x, Value(x.shape, x.dtype, name, array=x.numpy(), name=name))
        with tracer:
            results = dict(named_outputs(model(*arguments)))
    if not results:
        raise TypeError("to_onnx: the model returned no Tensor")
    outputs = {name: tracer.value_of(y, f"the {name}") for name, y in results.items()}

    needed = {*tracer.values[: len(inputs)], *outputs.values()}
    for value in reversed(tracer.values):
        if value in needed:
            needed.update(value.inputs)
    values = [value for value in tracer.values if value in needed]
    return Trace(len(arguments[0]), values, outputs), results


def named_outputs(result: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    """The Tensors in `result`: "output", or "output.0" and "output.key" inside a container."""
    if isinstance(result, Tensor):
        yield name, result
    elif isinstance(result, tuple | list | dict):
        for key, item in result.items() if isinstance(result, dict) else enumerate(result):
            yield from named_outputs(item, f"{name}.{key}")
    elif result is not None:
        raise TypeError(
            f"to_onnx: the model must return Tensors, alone or in tuples, lists and dicts, "
            f"but its {name} is of type {type(result).__name__}"
        )


def _recorded_copy(x: Tensor) -> Tensor:
    """On a recorded result, and on all that follows from it, `x += y` is an op that we see."""
    leaf = x.detach()
    leaf.requires_grad = x.dtype.kind == "f"
    return leaf.copy()


class _Followed(NamedTuple):
    """A tensor that the trace knows, as it was at the time of `record`."""

    value: Value
    tensor: Tensor  # held with its array, so that neither id is used again
    array: Any
    snapshot: NDArray[Any]
    record: tape.Record


class _Tracer(tape.Observer):
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.followed: dict[int, _Followed] = {}

    def follow(self, tensor: Tensor, value: Value) -> None:
        """Let `value` stand for `tensor`, and for its array, which `detach` hands on."""
        now = tape.Record(tape.Op(), [], tensor.detach())
        snapshot = tensor.numpy() if value.array is None else value.array
        followed = _Followed(value, tensor, tensor.data, snapshot, now)
        self.followed[id(tensor)] = followed
        self.followed.setdefault(id(tensor.data), followed)
        self.values.append(value)

    def on_forward(self, record: tape.Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        if not any(map(self._find, inputs)):  # what is made of constants is a constant
            return
        label = record.name + _place_in_users_code()
        sources = [self.value_of(x, f"an operand of {label}") for x in inputs]
        self.follow(result, Value(result.shape, result.dtype, label, record.op, sources))

    def value_of(self, tensor: Tensor, label: str) -> Value:
        """The value that stands for `tensor`, or else a new constant."""
        known, array = self._find(tensor), tensor.numpy()
        # The tape knows of writes that happened to change nothing; only a snapshot shows raw ones.
        if known and not tape.written_since(tensor, known.record) and equal(array, known.snapshot):
            return known.value
        constant = Value(tensor.shape, tensor.dtype, label, array=array, is_overwritten=bool(known))
        self.values.append(constant)
        return constant

    def _find(self, tensor: Tensor) -> _Followed | None:
        return self.followed.get(id(tensor)) or self.followed.get(id(tensor.data))


def equal(a: Any, b: Any) -> bool:
    """Whether two arrays or numbers are the same. NaN is the same as NaN."""
    return np.array_equal(a, b, equal_nan=True)


def _place_in_users_code() -> str:
    """The innermost line of the running forward pass that is not minidl's own, if there is one."""
    package = f"{Path(__file__).parents[1]}{os.sep}"
    for frame, line in traceback.walk_stack(None):
        if frame.f_code is trace.__code__:
            break
        if not frame.f_code.co_filename.startswith(package):
            return f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return ""

"""One forward pass, written down as the values that its outputs were computed from."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minidl.graph import Tracer, Value
from minidl.graph.source import Source, users_line
from minidl.graph.tracer import needed_for
from minidl.nn import Module
from minidl.shapes import Shape
from minidl.tape import enable_grad
from minidl.tensor import Tensor


class ExportError(ValueError):
    """The model does something that an ONNX file with a free batch axis cannot repeat."""


class Trace(NamedTuple):
    """The model's inputs, then every value that an output needs, each after its own inputs.

    A value is an op's result, a constant (with an `array`), or an input of the model (neither).
    """

    size: Shape  # the lengths of the free axes
    values: list[Value]
    outputs: dict[str, Value]
    labels: dict[Value, str]  # what a message calls each value


def trace(
    model: Module, inputs: Mapping[str, Tensor], size: Shape = ()
) -> tuple[Trace, dict[str, Tensor]]:
    """Run `model` on copies of `inputs`. Returns the trace and the outputs."""
    tracer, caller = Tracer(keeps_arrays=True), users_line()
    with enable_grad():
        arguments = [_recorded_copy(x) for x in inputs.values()]
        given = [tracer.add(x, name) for name, x in zip(inputs, arguments, strict=True)]
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            tracer.add(x, name)
        with tracer:
            results = dict(named_outputs(model(*arguments)))
    if not results:
        raise TypeError("to_onnx: the model returned no Tensor")
    outputs = {name: tracer.value_of(y) for name, y in results.items()}

    for value in tracer.values:
        if all(map(_is_constant, value.inputs)):  # what is made of constants is a constant
            value.op, value.inputs = None, ()
        if value.overwrites and _is_constant(value.overwrites):
            value.overwrites = None
        if value.op or value in given:
            value.array = None
    values = needed_for([*given, *outputs.values()], tracer.values)
    return Trace(size, values, outputs, _labels(values, outputs, caller)), results


def _is_constant(value: Value) -> bool:
    return not (value.name or value.op or value.overwrites)


def _labels(values: list[Value], outputs: dict[str, Value], caller: Source) -> dict[Value, str]:
    labels = {y: f"the {name}" for name, y in outputs.items()}
    for value in reversed(values):
        if value.op and value.source:
            place = f" ({Path(value.source.file).name}, line {value.source.line})"
            labels[value] = type(value.op).__name__ + (place if value.source != caller else "")
            labels |= dict.fromkeys(value.inputs, f"an operand of {labels[value]}")
        elif value.name:
            labels[value] = value.name if value.array is not None else f"the {value.name}"
    return labels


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

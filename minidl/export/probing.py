"""Traces a model at several sizes and on several inputs, and leaves it as it was.

One pass cannot tell a constant from a number that happened to be the batch size, or that the model
read out of its input. Several can: such a number differs between them.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl._support.containers import leaves
from minidl.compiler.tracer import SourceLine, Tracer, Value, needed_for, snapshot, users_line
from minidl.core import Shape, Tensor, enable_grad, no_grad, rng
from minidl.nn import Module

# Two sizes fix a number of the form `a * batch + b`, and the others test it.
BATCH_SIZES = (2, 3, 7)
# Inputs from these ranges should move any number that the model reads out of its input.
RANGES = ((0, 0), (0, 1), (-1, 0), (-3, 3), (0, 255), (-1e4, 0), (0, 1e4))
# For height and width, a factor and an addend. Some sizes are odd, and some suit any downsampling.
IMAGE_SIZES = [
    *[((1, a), (1, b)) for a, b in [(1, 2), (2, 3), (3, 1), (-1, 5), (6, -1), (13, 22), (28, 11)]],
    *[((a, 0), (b, 0)) for a, b in [(2, 1), (1, 3), (3, 2)]],
    *[((1, a), (1, b)) for a, b in [(192, 0), (0, 192)]],
]


class ExportError(ValueError):
    """The model does something that an ONNX file with a free batch axis cannot repeat."""


class TracedPass(NamedTuple):
    """The model's inputs, then every value that an output needs, each after its own inputs.

    A value is an op's result, a constant (with an `array`), or an input of the model (neither).
    """

    size: Shape  # the lengths of the free axes
    values: list[Value]
    outputs: dict[str, Value]
    labels: dict[Value, str]  # what a message calls each value


def probe(model: Module, example: Mapping[str, Tensor], spatial_axes: Shape) -> list[TracedPass]:
    """The passes of `model` in inference mode. The first is on the example.

    The `spatial_axes` of the inputs with four axes are free, as the batch is.
    """
    generator = np.random.default_rng(0)

    def run(inputs: Mapping[str, Tensor]) -> TracedPass:
        images = max(inputs.values(), key=lambda x: x.ndim == 4)
        with snapshot(model):
            rng.manual_seed(int(generator.integers(2**32)))  # so that random draws show
            return _trace(model, inputs, tuple(images.shape[i] for i in (0, *spatial_axes)))[0]

    def shuffled(batch: int, changes: Sequence[tuple[int, int]] = ()) -> dict[str, Tensor]:
        """Another size, filled with the example's own numbers."""
        inputs = {}
        for name, x in example.items():
            shape = [batch, *x.shape[1:]]
            axes = spatial_axes if x.ndim == 4 else ()
            for axis, (factor, addend) in zip(axes, changes, strict=False):
                shape[axis] = shape[axis] * factor + addend
            inputs[name] = _like(x, generator.choice(x.numpy().ravel(), shape))
        return inputs

    def uniform(low: float, high: float) -> dict[str, Tensor]:
        return {
            name: _like(x, generator.uniform(low, high, (BATCH_SIZES[0], *x.shape[1:])))
            for name, x in example.items()
        }

    passes = [run(example)]
    for batch in BATCH_SIZES:
        try:
            passes.append(run(shuffled(batch)))
        except Exception as error:
            fault = f"the model fails on a batch of {batch}: {error}"
            raise ExportError(f"to_onnx: the batch axis must be free, but {fault}") from error
    for inputs in [shuffled(1), *(uniform(low, high) for low, high in RANGES)]:
        with contextlib.suppress(Exception):  # a model may refuse inputs that it was not made for
            passes.append(run(inputs))

    errors = []
    for number, changes in enumerate(IMAGE_SIZES if spatial_axes else []):
        try:
            passes.append(run(shuffled(1 + number % 2, changes)))
        except Exception as error:  # a U-Net, for one, takes only multiples of some number
            errors.append(error)
    if len(errors) > len(IMAGE_SIZES) - 3:
        need = "free_size needs a model that takes images of other sizes"
        raise ExportError(f"to_onnx: {need}: {errors[0]}") from errors[0]
    return passes


def check_without_gradients(model: Module, example: Mapping[str, Tensor]) -> None:
    """We trace with gradients on. Refuse a model whose inference gives something else."""
    with snapshot(model):
        expected = {name: y.numpy() for name, y in _trace(model, example)[1].items()}
    with snapshot(model), no_grad():
        model.eval()
        for name, y in named_outputs(model(*(x.copy() for x in example.values()))):
            if not np.allclose(y.numpy(), expected[name], rtol=1e-3, atol=1e-4, equal_nan=True):
                raise ExportError(
                    f"to_onnx: the {name} is different under no_grad, where `y += z` works in "
                    "place and also changes the other names and views of y. Write y = y + z"
                )


def named_outputs(result: Any) -> Iterator[tuple[str, Tensor]]:
    """The Tensors in `result`: "output", or "output.0" and "output.key" inside a container."""
    for path, leaf in leaves(result):
        name = ".".join(map(str, ("output", *path)))
        if isinstance(leaf, Tensor):
            yield name, leaf
        elif leaf is not None:
            raise TypeError(
                "to_onnx: the model must return Tensors, alone or in tuples, lists and dicts, "
                f"but its {name} is of type {type(leaf).__name__}"
            )


def _trace(
    model: Module, inputs: Mapping[str, Tensor], size: Shape = ()
) -> tuple[TracedPass, dict[str, Tensor]]:
    """Switch `model` to inference and run it on copies of `inputs`: the pass and the outputs."""
    model.eval()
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
    return TracedPass(size, values, outputs, _labels(values, outputs, caller)), results


def _is_constant(value: Value) -> bool:
    return not (value.name or value.op or value.overwrites)


def _labels(values: list[Value], outputs: dict[str, Value], caller: SourceLine) -> dict[Value, str]:
    labels = {y: f"the {name}" for name, y in outputs.items()}
    for value in reversed(values):
        if value.op and value.source:
            place = f" ({Path(value.source.file).name}, line {value.source.line})"
            labels[value] = type(value.op).__name__ + (place if value.source != caller else "")
            labels |= dict.fromkeys(value.inputs, f"an operand of {labels[value]}")
        elif value.name:
            labels[value] = value.name if value.array is not None else f"the {value.name}"
    return labels


def _recorded_copy(x: Tensor) -> Tensor:
    """On a recorded result, and on all that follows from it, `x += y` is an op that we see."""
    leaf = x.detach()
    leaf.requires_grad = x.dtype.kind == "f"
    return leaf.copy()


def _like(x: Tensor, numbers: NDArray[Any]) -> Tensor:
    return Tensor(numbers > 0.5 if x.dtype == bool else numbers, x.dtype, device=x.device)

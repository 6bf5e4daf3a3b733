"""Traces a model at several sizes and on several inputs, and leaves it as it was."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import rng, tape
from minidl.export.tracing import ExportError, Trace, named_outputs, trace
from minidl.graph import snapshot
from minidl.nn import Module
from minidl.shapes import Shape
from minidl.tensor import Tensor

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


def probe(model: Module, example: Mapping[str, Tensor], spatial_axes: Shape = ()) -> list[Trace]:
    """The traces of `model` in inference mode. The first is on the example.

    The `spatial_axes` of the inputs with four axes are free, as the batch is.
    """
    generator = np.random.default_rng(0)

    def run(inputs: Mapping[str, Tensor]) -> Trace:
        images = max(inputs.values(), key=lambda x: x.ndim == 4)
        with _inference(model):
            rng.manual_seed(int(generator.integers(2**32)))  # so that random draws show
            return trace(model, inputs, tuple(images.shape[i] for i in (0, *spatial_axes)))[0]

    def shuffled(batch: int, changes: Sequence[tuple[int, int]] = ()) -> dict[str, Tensor]:
        """Another size, filled with the example's own numbers."""
        inputs = {}
        for name, x in example.items():
            shape = [batch, *x.shape[1:]]
            for axis, (factor, addend) in zip(
                spatial_axes, changes if x.ndim == 4 else (), strict=False
            ):
                shape[axis] = shape[axis] * factor + addend
            inputs[name] = _like(x, generator.choice(x.numpy().ravel(), shape))
        return inputs

    def uniform(low: float, high: float) -> dict[str, Tensor]:
        return {
            name: _like(x, generator.uniform(low, high, (BATCH_SIZES[0], *x.shape[1:])))
            for name, x in example.items()
        }

    traces = [run(example)]
    for batch in BATCH_SIZES:
        try:
            traces.append(run(shuffled(batch)))
        except Exception as error:
            raise ExportError(
                f"to_onnx: the batch axis must be free, but the model fails on a batch of "
                f"{batch}: {error}"
            ) from error
    for inputs in [shuffled(1), *(uniform(low, high) for low, high in RANGES)]:
        with contextlib.suppress(Exception):  # a model may refuse inputs that it was not made for
            traces.append(run(inputs))

    errors = []
    for number, changes in enumerate(IMAGE_SIZES if spatial_axes else []):
        try:
            traces.append(run(shuffled(1 + number % 2, changes)))
        except Exception as error:  # a U-Net, for one, takes only multiples of some number
            errors.append(error)
    if len(errors) > len(IMAGE_SIZES) - 3:
        raise ExportError(
            f"to_onnx: free_size needs a model that takes images of other sizes: {errors[0]}"
        ) from errors[0]
    return traces


def check_without_gradients(model: Module, example: Mapping[str, Tensor]) -> None:
    """We trace with gradients on. Refuse a model whose inference gives something else."""
    with _inference(model):
        _, traced = trace(model, example)
        expected = {name: y.numpy() for name, y in traced.items()}
    with _inference(model), tape.no_grad():
        for name, y in named_outputs(model(*(x.copy() for x in example.values()))):
            if not np.allclose(y.numpy(), expected[name], rtol=1e-3, atol=1e-4, equal_nan=True):
                raise ExportError(
                    f"to_onnx: the {name} is different under no_grad, where `y += z` works in "
                    "place and also changes the other names and views of y. Write y = y + z"
                )


def _like(x: Tensor, numbers: NDArray[Any]) -> Tensor:
    return Tensor(numbers > 0.5 if x.dtype == bool else numbers, x.dtype, device=x.device)


@contextlib.contextmanager
def _inference(model: Module) -> Iterator[None]:
    """Switch to inference, and afterwards undo that and whatever the pass did to the model."""
    with snapshot(model):
        model.eval()
        yield

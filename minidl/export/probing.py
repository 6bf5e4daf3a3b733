"""Traces a model at several batch sizes and on several inputs, and leaves it as it was."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import rng, tape
from minidl.export.tracing import ExportError, Trace, named_outputs, trace
from minidl.graph import snapshot
from minidl.nn import Module
from minidl.tensor import Tensor

# Two sizes fix a number of the form `a * batch + b`, and the others test it.
BATCH_SIZES = (2, 3, 7)
# Inputs from these ranges should move any number that the model reads out of its input.
RANGES = ((0, 0), (0, 1), (-1, 0), (-3, 3), (0, 255), (-1e4, 0), (0, 1e4))


def probe(model: Module, example: Mapping[str, Tensor]) -> list[Trace]:
    """The traces of `model` in inference mode. The first is on the example."""
    generator = np.random.default_rng(0)

    def run(inputs: Mapping[str, Tensor]) -> Trace:
        with _inference(model):
            rng.manual_seed(int(generator.integers(2**32)))  # so that random draws show
            return trace(model, inputs)[0]

    def shuffled(batch: int) -> dict[str, Tensor]:
        """Another batch size, filled with the example's own numbers."""
        return {
            name: _like(x, generator.choice(x.numpy().ravel(), (batch, *x.shape[1:])))
            for name, x in example.items()
        }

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

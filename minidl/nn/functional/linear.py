"""The dense layer's product, and the two ways from integers to vectors."""

import math

import numpy as np

from minidl.core import Operand, Shape, Tensor, as_float, is_integer
from minidl.core.functions import arange
from minidl.core.ops import arithmetic, elementwise, movement
from minidl.nn.functional import checks


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`: `(..., inputs)` with `(outputs, inputs)` gives `(..., outputs)`."""
    x, weight, *biases = checks.with_weights("linear", x, weight, bias)
    shape = linear_shape(x.shape, weight.shape)
    for bias in biases:
        checks.check_shape("linear", "a bias", bias, weight.shape[:1])
    if x.ndim == 2:
        return x.apply(arithmetic.Linear(), weight, *biases)
    return linear(x.reshape(math.prod(shape[:-1]), x.shape[-1]), weight, *biases).reshape(shape)


def linear_shape(shape: Shape, weight_shape: Shape) -> Shape:
    """The shape of `linear`'s result."""
    if len(weight_shape) != 2:
        raise ValueError(f"linear: expected a weight (outputs, inputs), got shape {weight_shape}")
    outputs, inputs = weight_shape
    if shape[-1:] != (inputs,):
        fix = ". Flatten the images first" if len(shape) > 2 else ""
        raise ValueError(
            f"linear: weight {weight_shape} takes {inputs} features on the last axis, "
            f"but the input is {shape}{fix}"
        )
    return (*shape[:-1], outputs)


def embedding(indices: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight`, `(count, features)`, at `indices`: `(...)` gives `(..., features)`.

    The row `padding_idx` gets no gradient.
    """
    op, weight = "embedding", as_float(weight)
    if weight.ndim != 2:
        raise ValueError(f"{op}: expected a weight (count, features), got shape {weight.shape}")
    count, features = weight.shape
    indices = checks.integers(op, "indices", indices, weight.device)
    column = indices.apply(elementwise.Bounded(f"{op}: indices", 0, count - 1)).reshape(-1, 1)
    rows = weight.apply(movement.Take(0), column)
    if padding_idx is not None:
        rows = rows.where(column != padding_row(op, padding_idx, count), rows.detach())
    return rows.reshape(*indices.shape, features)


def padding_row(op: str, padding_idx: int, count: int) -> int:
    """`padding_idx`, which may count from the end, as one of `count` rows."""
    if not is_integer(padding_idx) or not -count <= padding_idx < count:
        raise ValueError(f"{op}: padding_idx must be one of the {count} rows, got {padding_idx!r}")
    return int(padding_idx) % count


def one_hot(labels: Operand, num_classes: int = -1) -> Tensor:
    """Labels `(...)` as int64 `(..., num_classes)`: a one in each label's place, among zeros.

    By default the largest label decides how many classes there are.
    """
    labels = checks.integers("one_hot", "labels", labels)
    if num_classes == -1 and labels.size:
        num_classes = max(int(labels.max().item()) + 1, 1)
    classes = checks.positive("one_hot", "num_classes", num_classes)
    labels = labels.apply(elementwise.Bounded("one_hot: labels", 0, classes - 1))
    is_label: Tensor = labels[..., None] == arange(classes, dtype=np.int64, device=labels.device)
    return is_label.astype(np.int64)

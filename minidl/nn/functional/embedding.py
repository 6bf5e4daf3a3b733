"""From integers to vectors."""

import numpy as np

from minidl.functions import arange
from minidl.nn.functional import checks
from minidl.ops import lookup
from minidl.ops.elementwise import Bounded
from minidl.shapes import is_integer
from minidl.tensor import Operand, Tensor, as_float


def embedding(indices: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight`, `(count, features)`, at `indices`: `(...)` gives `(..., features)`.

    The row `padding_idx` gets no gradient.
    """
    op, weight = "embedding", as_float(weight)
    if weight.ndim != 2:
        raise ValueError(f"{op}: expected a weight (count, features), got shape {weight.shape}")
    count, features = weight.shape
    indices = checks.integers(op, "indices", indices, weight.device)
    column = indices.apply(Bounded(f"{op}: indices", 0, count - 1)).reshape(-1, 1)
    rows = weight.apply(lookup.Take(0), column)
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
    labels = labels.apply(Bounded("one_hot: labels", 0, classes - 1))
    is_label: Tensor = labels[..., None] == arange(classes, dtype=np.int64, device=labels.device)
    return is_label.astype(np.int64)

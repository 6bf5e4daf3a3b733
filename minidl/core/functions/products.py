"""The matrix product, and Einstein's summation, which is made of matrix products."""

import math
import re
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from minidl.core.tensor import Operand, Tensor, as_tensors

Labels: TypeAlias = list[str]  # one for each axis. Those that `...` stands for are ".1", ".0"
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`: `(..., n, k)` with `(..., k, m)` gives `(..., n, m)`."""
    a, b = as_tensors(a, b)
    return a @ b


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """Multiply the operands, and sum over each letter that the result lacks, as in NumPy.

    The operands are taken in pairs, from left to right.

    >>> minidl.einsum("nij,njk->nik", minidl.ones(5, 2, 3), minidl.ones(5, 3, 4)).shape
    (5, 2, 4)
    """
    tensors = as_tensors(*operands) if operands else []
    terms, output = _parse(subscripts, tensors)
    (y, labels), *others = [_diagonal(x, term) for x, term in zip(tensors, terms, strict=True)]
    for number, (x, term) in enumerate(others, start=2):
        needed = {*output, *(label for later in terms[number:] for label in later)}
        y, labels = _contract(y, labels, x, term, needed)
    return _arranged(y, labels, output).astype(tensors[0].dtype)


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes, and of the result's."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise ValueError(f'einsum: subscripts must be like "ij,jk->ik", got {subscripts!r}')
    left, arrow, right = text.partition("->")
    parts, shapes = left.split(","), [x.shape for x in tensors]
    terms = [_labels(part, x.ndim + 3 - len(part)) for part, x in zip(parts, tensors, strict=False)]
    if len(parts) != len(tensors) or list(map(len, terms)) != list(map(len, shapes)):
        raise ValueError(f"einsum: subscripts {subscripts!r} do not fit shapes {shapes}")

    used = [label for term in terms for label in term]
    lengths = [length for shape in shapes for length in shape]
    for label in used:
        if len({n for other, n in zip(used, lengths, strict=True) if other == label} - {1}) > 1:
            name = "..." if label[0] == "." else label
            raise ValueError(f"einsum: {name!r} of {subscripts!r} has two lengths in {shapes}")
    if not arrow:  # then the result has the letters that occur once, in alphabetical order
        right = "..." + "".join(sorted(x for x in used if x.isalpha() and used.count(x) == 1))
    output = _labels(right, len({label for label in used if label[0] == "."}))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise ValueError(f"einsum: the result in {subscripts!r} has a repeated or a new letter")
    return terms, output


def _labels(term: str, dotted_axes: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *(f".{i}" for i in reversed(range(dotted_axes if dots else 0))), *after]


def _diagonal(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """One axis for each label: where a label repeats, the diagonal of its axes."""
    lengths = dict(zip(labels, x.shape, strict=True))
    if len(lengths) == len(labels):
        return x, labels
    if x.shape != tuple(lengths[label] for label in labels):
        raise ValueError(f"einsum: a repeated letter has two lengths in shape {x.shape}")
    grid = dict(zip(lengths, np.indices(tuple(lengths.values()), sparse=True), strict=True))
    return x[*[grid[label] for label in labels]], list(lengths)


def _arranged(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """`x` with the `wanted` axes in that order, summed over its others."""
    kept = [label for label in labels if label in wanted]
    if kept != labels:
        x = x.sum([axis for axis, label in enumerate(labels) if label not in kept])
    return x.transpose([kept.index(label) for label in wanted])


def _contract(
    a: Tensor, a_labels: Labels, b: Tensor, b_labels: Labels, needed: Collection[str]
) -> tuple[Tensor, Labels]:
    """The product of two operands, as `(*batch, rows, depth) @ (*batch, depth, columns)`."""
    a_sizes = dict(zip(a_labels, a.shape, strict=True))
    b_sizes = dict(zip(b_labels, b.shape, strict=True))
    batch = [x for x in a_labels if x in b_labels and x in needed]
    depth = [x for x in a_labels if x in b_labels and x not in needed]
    rows = [x for x in a_labels if x not in b_labels and x in needed]
    columns = [x for x in b_labels if x not in a_labels and x in needed]
    inner = np.broadcast_shapes([a_sizes[x] for x in depth], [b_sizes[x] for x in depth])

    def matrices(x: Tensor, labels: Labels, own: Labels) -> Tensor:
        x = _arranged(x, labels, batch + own + depth)
        outer = x.shape[: x.ndim - len(depth)]
        shape = *outer[: len(batch)], math.prod(outer[len(batch) :]), math.prod(inner)
        return x.broadcast_to(*outer, *inner).reshape(shape)

    y = matrices(a, a_labels, rows) @ matrices(b, b_labels, columns).swapaxes(-1, -2)
    shape = *y.shape[:-2], *[a_sizes[x] for x in rows], *[b_sizes[x] for x in columns]
    return y.reshape(shape), batch + rows + columns

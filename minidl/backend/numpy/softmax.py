"""Cross-entropy of many samples with few classes, as in segmentation. Arrays are `(classes, N)`."""

import numpy as np

from minidl.backend.base import Array

MOST_CLASSES = 64  # a longer sum in float32 would drift


def cross_entropy(logits: Array, targets: Array) -> Array:
    """`Backend.cross_entropy`, for finite scores."""
    shifted = logits - logits.max(axis=0)
    picked = np.einsum("cn,cn->n", targets, shifted)
    total = np.exp(shifted, out=shifted).sum(axis=0)
    return np.log(total, out=total) * targets.sum(axis=0) - picked


def cross_entropy_grad(grad: Array, logits: Array, targets: Array) -> Array:
    """`Backend.cross_entropy_grad`."""
    out = logits - logits.max(axis=0)
    np.exp(out, out=out)
    out *= targets.sum(axis=0) / out.sum(axis=0)
    out -= targets
    out *= grad
    return out

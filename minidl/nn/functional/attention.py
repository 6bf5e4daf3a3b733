"""Attention: each query takes an average of the values, weighted by how well their keys match."""

import math

import numpy as np

from minidl.core import Operand, Tensor
from minidl.core.functions import arange, where
from minidl.nn.functional import checks
from minidl.nn.functional.activations import dropout, softmax


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value`. Vaswani et al. (2017), "Attention is all you need".

    `(..., L, E)`, `(..., S, E)` and `(..., S, V)` give `(..., L, V)`. `scale` is `1 / sqrt(E)` by
    default. `attn_mask` broadcasts to `(..., L, S)`: it is True where a query may look, or holds
    floats that are added to the scores. With `is_causal`, no query looks at a later key. A query
    that may look nowhere gives zeros. `dropout_p` is always applied to the weights.
    """
    op = "scaled_dot_product_attention"
    query, key, value = checks.with_weights(op, query, key, value)
    shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) < 2 or (key.shape[-2:] != (value.shape[-2], query.shape[-1])):
        raise ValueError(
            f"{op}: expected a query (..., L, E), a key (..., S, E) and a value (..., S, V), "
            f"got shapes {shapes}"
        )
    mask = None if attn_mask is None else checked_mask(op, "attn_mask", attn_mask, query)
    scale = query.shape[-1] ** -0.5 if scale is None else checks.number(op, "scale", scale)
    weights = attention_weights(query * scale, key, mask, is_causal)
    return dropout(weights, checks.fraction(op, "dropout_p", dropout_p)) @ value


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """The weights `(..., L, S)` of scaled queries. `mask` is as in the function above."""
    scores = query @ key.swapaxes(-1, -2)
    if is_causal:
        queries, keys = (arange(n, dtype=np.int64, device=key.device) for n in scores.shape[-2:])
        scores = scores.where(keys <= queries[:, None], -math.inf)
    if mask is None:
        return softmax(scores)
    lengths = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    if mask.ndim > scores.ndim or any(length not in (1, wanted) for length, wanted in lengths):
        raise ValueError(f"attn_mask of shape {mask.shape} does not broadcast to {scores.shape}")
    scores = scores.where(mask, -math.inf) if mask.dtype == bool else scores + mask
    is_blind = (scores == -math.inf).all(-1, keepdims=True)  # such a row's softmax would be NaN
    return where(is_blind, 0, softmax(where(is_blind, 0, scores)))


def checked_mask(op: str, name: str, mask: Operand, like: Tensor) -> Tensor:
    """`mask` as a Tensor of bools, or of the floats that `like` holds."""
    mask = mask if isinstance(mask, Tensor) else Tensor(mask, device=like.device)
    if mask.dtype.kind in "iu":
        raise TypeError(f"{op}: {name} holds bools, or floats to add. Got {mask.dtype}")
    return mask if mask.dtype == bool else mask.astype(like.dtype)
